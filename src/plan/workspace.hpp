// Hands out consecutive parts of a workspace, which is null while only its size is wanted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "plan/plan.hpp"

namespace deltarule::detail {

inline void* bytes_after(const void* start, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not start from null.
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(start) + bytes);
}

class Workspace {
 public:
  explicit Workspace(void* start = nullptr) : start_(start) {}

  static size_t aligned(size_t bytes) {
    return ceil_div(bytes, kWorkspaceAlignment) * kWorkspaceAlignment;
  }

  // Returns the part's offset.
  size_t reserve(size_t bytes) { return std::exchange(used_, used_ + aligned(bytes)); }
  void* take_bytes(size_t bytes) {
    return bytes_after(start_, static_cast<int64_t>(reserve(bytes)));
  }
  void* take(int64_t count, int32_t dtype) { return take_bytes(count * element_bytes(dtype)); }
  float* take_floats(int64_t count) { return static_cast<float*>(take(count, DELTARULE_F32)); }

  [[nodiscard]] void* rest() const { return bytes_after(start_, static_cast<int64_t>(used_)); }
  [[nodiscard]] size_t used() const { return used_; }

 private:
  void* start_;
  size_t used_ = 0;
};

}  // namespace deltarule::detail
