// Proves that a summary lost nothing by starting late. With S the true state at its window's start,
// it left out M S. The pass that gives the outputs meets that S, and bounds the product.
#pragma once

#include "cuda/prefill/fused_sm90/state/io.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// The largest sum of magnitudes in one of a warp's columns, or NaN. This norm bounds products, and
// unlike a sum of squares it has all of fp32's range.
template <typename Shape>
__device__ __forceinline__ float column_norm(const State& state) {
  float sums[2] = {};
#pragma unroll
  for (int e = 0; e < Shape::kSteps * 8; ++e) {
    sums[e / 2 % 2] += fabsf(state[e]);
  }
  const uint32_t bits = max(__float_as_uint(quad_sum(sums[0])), __float_as_uint(quad_sum(sums[1])));
  return __uint_as_float(__reduce_max_sync(kFullWarp, bits));
}

// At the end of a summary.
template <typename Shape>
__device__ __forceinline__ void record_norm(const State& state, const Schedule& schedule,
                                            const Chunk& chunk, const Lane& lane) {
  Window& window = schedule.windows[chunk.window];
  const float norm = column_norm<Shape>(state);
  if (lane.index == 0) {
    (is_transition<Shape>() ? window.transition
                            : window.added)[first_value_column(chunk, lane) / kBlock] = norm;
  }
}

// At the window's start.
template <typename Shape>
__device__ __forceinline__ void check_window(const State& state, const Schedule& schedule,
                                             const Chunk& chunk, const Lane& lane) {
  constexpr float kNegligible = 0x1p-12F;  // half of fp16's rounding
  const Window& window = schedule.windows[chunk.window];
  const float transition = window.transition[lane.index % Window::kWarps];
  const float added = window.added[first_value_column(chunk, lane) / kBlock];
  if (!(transition * column_norm<Shape>(state) <= kNegligible * added)) {
    schedule.doubts[chunk.sequence] = 1;
    schedule.counts->doubts = 1;
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
