// Hands out consecutive parts of a workspace, which is null while only its size is wanted.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "core/stages.hpp"
#include "plan/plan.hpp"

namespace deltarule::detail {

inline void* bytes_after(const void* start, int64_t bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): pointer arithmetic may not start from null.
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(start) + bytes);
}

// Lays dense tensors end to end.
class DenseRows {
 public:
  DenseRows(const Problem& problem, void* start) : problem_(problem), start_(start) {}

  TokenView take(const TokenView& like, int64_t channels, int32_t dtype) {
    const TokenView view =
        rows_like(problem_, like, start_, bytes_, dtype, channels, like.heads * channels);
    bytes_ += problem_.batch * view.batch_stride * element_bytes(dtype);
    return view;
  }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  const Problem& problem_;
  void* start_;
  size_t bytes_ = 0;
};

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
  TokenView take_rows(const Problem& problem, const TokenView& like, int64_t channels,
                      int32_t dtype) {
    DenseRows rows(problem, rest());
    const TokenView view = rows.take(like, channels, dtype);
    reserve(rows.bytes());
    return view;
  }

  [[nodiscard]] void* rest() const { return bytes_after(start_, static_cast<int64_t>(used_)); }
  [[nodiscard]] size_t used() const { return used_; }

 private:
  void* start_;
  size_t used_ = 0;
};

}  // namespace deltarule::detail
