// T = (I + A)^-1 for a chunk's strictly lower triangular A, by four warps.
#pragma once

#include "cuda/backward/common/moves.cuh"

namespace deltarule::detail::gpu::backward {

struct InverseMemory {
  alignas(16) std::byte blocks[triangle_bytes(2)];  // A; on the diagonal, T transposed
  alignas(16) float diagonal[kChunkBlocks][kBlock][kBlock];
};

// Forward substitution in fp32, a column to a lane.
__device__ __forceinline__ void invert_diagonal(const float (&lower)[kBlock][kBlock],
                                                const SharedPlace<2>& transposed) {
  const int column = lane_index() % kBlock;
  Piece solved[2];
#pragma unroll
  for (int row = 0; row < kBlock; ++row) {
    float value = row == column ? 1.0F : 0.0F;
#pragma unroll
    for (int earlier = 0; earlier < row; ++earlier) {
      value -= lower[row][earlier] * solved[earlier / kPiece].at[earlier % kPiece];
    }
    solved[row / kPiece].at[row % kPiece] = value;
  }
  const int half = lane_index() / kBlock;
  store_planes(transposed.data + column % 8 * transposed.row_bytes +
                   column / 8 * transposed.down_bytes + half * transposed.across_bytes,
               2, transposed.plane_bytes, half == 0 ? solved[0] : solved[1]);
}

// Each warp has put its row of A in `memory`, and solves that row of T (I + A) = I from the right.
__device__ __forceinline__ void invert(InverseMemory& memory, int row,
                                       const Packed<kInversePlanes>& inverse) {
  const Packed<2> blocks{memory.blocks};
  __syncwarp();
  invert_diagonal(memory.diagonal[row], blocks.block(row, row).place);
  __syncthreads();

  Left<2> solved[kChunkBlocks] = {};
#pragma unroll
  for (int column = kChunkBlocks - 1; column >= 0; --column) {
    if (column > row) {
      continue;
    }
    const auto own_inverse = blocks.block(column, column).transposed();
    if (column == row) {
      solved[column] = own_inverse;
    } else {
      Block known;
#pragma unroll
      for (int later = column + 1; later < kChunkBlocks; ++later) {
        if (later <= row) {
          add_product(known, solved[later], right(blocks.block(later, column)));
        }
      }
#pragma unroll
      for (int element = 0; element < 8; ++element) {
        known[element] = -known[element];
      }
      Block block;
      add_product(block, narrow<2>(known), right(own_inverse));
      solved[column] = narrow<2>(block);
    }
    inverse.store(row, column, solved[column]);
  }
}

__device__ __forceinline__ Packed<kInversePlanes> inverse_of(const Plan& plan, int64_t record) {
  return {plan.inverses + record * triangle_bytes(kInversePlanes)};
}

template <int kPlanes>
__device__ __forceinline__ Packed<kPlanes> attention_of(const Plan& plan, int64_t record) {
  return {plan.attention + record * triangle_bytes(kPlanes)};
}

}  // namespace deltarule::detail::gpu::backward
