// The memory that a call reads and writes, gathered so that overlaps are refused before it starts.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "core/status.hpp"

namespace deltarule::detail {

// Pools may coincide exactly, slot for slot: the slot indices keep their uses apart.
enum class Access : uint8_t { kRead, kWrite, kReadPool, kWritePool };

struct Region {
  const char* name;
  const deltarule_tensor* tensor;
  uintptr_t begin;  // the lowest byte
  uintptr_t end;    // past the highest byte
  Access access;
};

class Regions {
 public:
  // The tensor has passed check_tensor and outlives this. Absent and empty tensors are ignored.
  void add(const char* name, const deltarule_tensor& tensor, Access access);

  // Nothing written shares a byte with itself or with another tensor. Interleaved views, such as
  // slices of one buffer, pass. Null pointers are left out, so a call can be planned without them.
  Status check_overlap() const;
  Status check_not_null(bool only_indices = false) const;

  [[nodiscard]] std::span<const Region> all() const { return {regions_.data(), count_}; }

  bool known_places = false;  // the caller vouches that each tensor lies on the call's device

 private:
  static constexpr size_t kCapacity = 64;  // more than any entry point has tensors

  std::array<Region, kCapacity> regions_;
  size_t count_ = 0;
};

}  // namespace deltarule::detail
