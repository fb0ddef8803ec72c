// A chunk's tokens for one strip, as accumulators, and how accumulators become left operands.
#pragma once

#include "cuda/prefill/two_pass/planes.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

inline constexpr int kTokenTiles = kChunk / 8;

// A chunk's tokens for one strip: element i of a tile is token 2 quad_lane() + i % 2 of its eight,
// and column 2 quad_index() + i / 2.
using TokenTiles = float[kTokenTiles][4];

// Of this lane's share of one of its two columns.
template <int kTiles>
__device__ __forceinline__ float largest_magnitude(const float (&tiles)[kTiles][4], int column) {
  float largest = 0;
#pragma unroll
  for (const auto& tile : tiles) {
    largest = fmaxf(largest, fmaxf(fabsf(tile[2 * column]), fabsf(tile[2 * column + 1])));
  }
  return largest;
}

// Makes left operands of accumulator tiles, with a scale for each column.
template <typename Element>
struct TilePacker {
  RangeScale scales[2];

  template <int kTiles>
  __device__ __forceinline__ explicit TilePacker(const float (&tiles)[kTiles][4]) {
    if constexpr (kNeedsScaling<Element>) {
      scales[0] = RangeScale::fitting(quad_max(largest_magnitude(tiles, 0)));
      scales[1] = RangeScale::fitting(quad_max(largest_magnitude(tiles, 1)));
    }
  }

  [[nodiscard]] __device__ __forceinline__ Halves<Element> pack(const float (&first)[4],
                                                                const float (&second)[4]) const {
    Halves<Element> operand;
    operand.set(0, first[0], first[1], scales[0]);
    operand.set(1, first[2], first[3], scales[1]);
    operand.set(2, second[0], second[1], scales[0]);
    operand.set(3, second[2], second[3], scales[1]);
    return operand;
  }
};

}  // namespace deltarule::detail::gpu::prefill::two_pass
