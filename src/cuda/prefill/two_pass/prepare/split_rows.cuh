// Writes fp32 keys and queries as the two fp16 planes that the wgmma scan multiplies: a row is its
// high plane, then its low one, each padded with zeros.
#pragma once

#include "cuda/prefill/two_pass/planes.cuh"
#include "cuda/prefill/two_pass/prepare/scalar_gram.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

// No entry exceeds its row's norm. The floor covers a square that has underflowed.
__device__ __forceinline__ RangeScale row_scale(float square) {
  return RangeScale::fitting(sqrtf(fmaxf(square, 0x1p-120F)));
}

// `keys`, the width of a plane, is 64 or 128. A lane takes four channels.
__device__ __forceinline__ void split_rows(const Rows& source, const Rows& planes, int keys,
                                           int length, const float (&squares)[kChunk]) {
  constexpr int kBatch = 8;  // loads in flight
  const int row_step = keys == 128 ? 1 : 2;
  const int channel = 4 * lane_index() & (keys - 1);
  const RangeScale own_scale = row_scale(squares[lane_index()]);
#pragma unroll 1
  for (int first = 0; first < length; first += kBatch * row_step) {
    const int own_row = first + (keys == 128 ? 0 : lane_index() / 16);
    const int present_rows = 4 * channel < source.width ? length : 0;
    const std::byte* from = source.row(own_row) + 4 * channel;
    std::byte* to = planes.row(own_row) + 2 * channel;
    float4 loaded[kBatch] = {};
#pragma unroll
    for (int index = 0; index < kBatch; ++index, from += row_step * source.stride) {
      if (own_row + index * row_step < present_rows) {
        loaded[index] = *reinterpret_cast<const float4*>(from);
      }
    }
#pragma unroll
    for (int index = 0; index < kBatch; ++index, to += row_step * planes.stride) {
      const int row = own_row + index * row_step;
      const RangeScale scale = {.down = __shfl_sync(kFullWarp, own_scale.down, row)};
      Halves<float> halves;
      halves.set(0, loaded[index].x, loaded[index].y, scale);
      halves.set(1, loaded[index].z, loaded[index].w, scale);
      if (row < length) {
        *reinterpret_cast<uint2*>(to) = {halves.planes[0][0], halves.planes[0][1]};
        *reinterpret_cast<uint2*>(to + 2 * keys) = {halves.planes[1][0], halves.planes[1][1]};
      }
    }
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
