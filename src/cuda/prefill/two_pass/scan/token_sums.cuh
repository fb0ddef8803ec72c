// A chunk's tokens for one strip, as accumulators, and how accumulators become left operands.
#pragma once

#include "cuda/prefill/two_pass/planes.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

inline constexpr int kTokenTiles = kChunk / 8;

// A chunk's tokens for one strip, transposed. Entry i of a tile of eight tokens is token
// 2 quad_lane() + i % 2, and value column 2 quad_index() + i / 2.
using TokenSums = Accumulator<kChunk>;

// Of this lane's share of one of its two value columns.
template <int kWidth>
__device__ __forceinline__ float largest_magnitude(const Accumulator<kWidth>& matrix, int column) {
  float largest = 0;
#pragma unroll
  for (int tile = 0; tile < kWidth / 8; ++tile) {
    const auto& entries = matrix.half_block(tile);
    largest = fmaxf(largest, fmaxf(fabsf(entries[2 * column]), fabsf(entries[2 * column + 1])));
  }
  return largest;
}

// Makes left operands of a matrix's blocks, with a scale for each value column.
template <typename Element>
struct ColumnPacker {
  RangeScale scales[2];

  template <int kWidth>
  __device__ __forceinline__ explicit ColumnPacker(const Accumulator<kWidth>& matrix) {
    if constexpr (kNeedsScaling<Element>) {
      scales[0] = RangeScale::fitting(quad_max(largest_magnitude(matrix, 0)));
      scales[1] = RangeScale::fitting(quad_max(largest_magnitude(matrix, 1)));
    }
  }

  [[nodiscard]] __device__ __forceinline__ LeftPlanes<Element> pack(const Block& block) const {
    LeftPlanes<Element> operand;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      set_pair(operand, quarter, block[2 * quarter], block[2 * quarter + 1], scales[quarter % 2]);
    }
    return operand;
  }

  // What restores an entry of a product with those operands.
  [[nodiscard]] __device__ __forceinline__ float up(int entry) const {
    return scales[entry % 4 / 2].up;
  }
};

}  // namespace deltarule::detail::gpu::prefill::two_pass
