// Writes a slab of fp32 rows as the two fp16 planes that the slab scan multiplies.
#pragma once

#include "cuda/prefill/two_pass/planes.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

// The slab has one scale, so rows down to 2^-17 of its largest entry keep all 22 bits. It is read
// twice, since the callers' sums leave few registers.
__device__ __forceinline__ void split_slab(const Tile& slab, SplitSlab& split) {
  const auto keys_of = [&slab](int tile, int half) {
    return slab.at<float4>(8 * tile + quad_index(), (2 * quad_lane() + half) * sizeof(float4));
  };
  float largest = 0;
#pragma unroll
  for (int index = 0; index < 2 * kChunk / 8; ++index) {
    const float4 x = keys_of(index / 2, index % 2);
    largest = fmaxf(largest, fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))));
  }
  const RangeScale scale =
      RangeScale::fitting(__uint_as_float(__reduce_max_sync(kFullWarp, __float_as_uint(largest))));
  split.up[lane_index()] = scale.up;
  __syncwarp();
#pragma unroll
  for (int tile = 0; tile < kChunk / 8; ++tile) {
    LeftPlanes<float> halves;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 x = keys_of(tile, half);
      set_pair(halves, 2 * half, x.x, x.y, scale);
      set_pair(halves, 2 * half + 1, x.z, x.w, scale);
    }
#pragma unroll
    for (int plane = 0; plane < 2; ++plane) {
      const uint32_t(&words)[4] = halves.quarters[plane];
      reinterpret_cast<uint4&>(split.planes[plane][tile][lane_index()]) = {words[0], words[1],
                                                                           words[2], words[3]};
    }
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
