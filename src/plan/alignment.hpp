// What Hopper's kernels ask of a tensor's layout.
#pragma once

#include <cstdint>

#include "core/problem.hpp"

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

// The bytes in each of `parts` equal runs of a head's state, as a bulk prefetch takes them. 0 if
// the pool is absent, or its heads are not dense and aligned.
inline uint32_t state_run_bytes(const Problem& problem, const StateView& pool, int32_t parts) {
  constexpr int64_t kGranule = 16;
  const int64_t size = element_bytes(pool.dtype);
  const int64_t strides = pool.slot_stride | pool.head_stride | problem.token_state_stride;
  const bool dense = problem.state_layout == DELTARULE_STATE_KV
                         ? pool.key_stride == problem.value_dim
                         : pool.value_stride == problem.key_dim;
  if (!pool.present() || !dense || !is_aligned(pool.data, kGranule) ||
      (strides & (kGranule / size - 1)) != 0) {
    return 0;
  }
  return static_cast<uint32_t>(size * problem.key_dim * problem.value_dim / parts / kGranule *
                               kGranule);
}

}  // namespace deltarule::detail
