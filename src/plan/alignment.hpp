// What Hopper's kernels ask of a tensor's layout.
#pragma once

#include <cstdint>

#include "core/views.hpp"

namespace deltarule::detail {

inline bool is_aligned(const void* data, int bytes) {
  return reinterpret_cast<uintptr_t>(data) % static_cast<uintptr_t>(bytes) == 0;
}

// TMA and the vector loads need rising strides and whole 16-byte units.
inline bool loads_as_tiles(const TokenView& view) {
  constexpr int64_t kStrideLimit = int64_t{1} << 38;
  const auto fits = [&](int64_t stride) {
    return stride > 0 && stride < kStrideLimit && stride * element_bytes(view.dtype) % 16 == 0;
  };
  return view.per_channel && is_aligned(view.data, 16) && fits(view.batch_stride) &&
         fits(view.token_stride) && fits(view.head_stride);
}

// Whether neighbours along the state's last axis can move as one word.
inline bool moves_in_pairs(const StateView& view) {
  const int64_t row_stride = view.value_stride == 1 ? view.key_stride : view.value_stride;
  return !view.present() || (is_aligned(view.data, 2 * element_bytes(view.dtype)) &&
                             (view.slot_stride | view.head_stride | row_stride) % 2 == 0);
}

}  // namespace deltarule::detail
