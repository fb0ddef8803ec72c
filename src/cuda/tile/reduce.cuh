// Sums and maxima across the lanes of a warp.
#pragma once

#include "cuda/tile/lanes.cuh"

namespace deltarule::detail::gpu {

// These two join the lanes whose indices differ only in the bits from kLowest to kHighest.
template <int kLowest, int kHighest>
__device__ __forceinline__ float sum_lanes(float value) {
#pragma unroll
  for (int bit = kLowest; bit <= kHighest; bit *= 2) {
    value += __shfl_xor_sync(kFullWarp, value, bit);
  }
  return value;
}

template <int kLowest, int kHighest>
__device__ __forceinline__ float max_lanes(float value) {
#pragma unroll
  for (int bit = kLowest; bit <= kHighest; bit *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kFullWarp, value, bit));
  }
  return value;
}

__device__ __forceinline__ float quad_sum(float value) { return sum_lanes<1, 2>(value); }
__device__ __forceinline__ float quad_max(float value) { return max_lanes<1, 2>(value); }
__device__ __forceinline__ float warp_sum(float value) { return sum_lanes<1, 16>(value); }

// Two lanes that differ in kBit each have a part of two sums. The lower ends with the first sum,
// and the higher with the second.
template <int kBit>
__device__ __forceinline__ float sum_own(float first, float second, int lane) {
  const bool higher = (lane & kBit) != 0;
  return (higher ? second : first) + __shfl_xor_sync(kFullWarp, higher ? first : second, kBit);
}

// Over this lane and those before it.
__device__ __forceinline__ float prefix_sum(float value, int lane = lane_index()) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(kFullWarp, value, distance);
    value += lane >= distance ? earlier : 0.0F;
  }
  return value;
}

// Over this lane and those after it.
__device__ __forceinline__ float suffix_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float later = __shfl_down_sync(kFullWarp, value, distance);
    value += lane_index() + distance < 32 ? later : 0.0F;
  }
  return value;
}

}  // namespace deltarule::detail::gpu
