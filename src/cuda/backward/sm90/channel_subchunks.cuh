// The pairs of tokens within a chunk, for per-channel gates. Rows are key channels.
//
// A subchunk of 8 tokens has a reference point half way down its decay. A token that reads is
// decayed from there, and one that is written up to there, so no factor passes 2^81. Reference
// points are whole powers of two apart: an operand is rounded once, and then moves between them
// exactly.
#pragma once

#include "cuda/backward/sm90/panels.cuh"

namespace deltarule::detail::gpu::backward::sm90 {

inline constexpr int kSubchunk = 8;
inline constexpr int kSubchunks = kChunk / kSubchunk;
// A stronger decay leaves less than a millionth, which bf16 cannot tell from nothing.
inline constexpr float kStrongestLog2Decay = -20;

// For a lane's two channels: the decay over half of each subchunk.
using HalfDecays = float[kSubchunks][2];

// Goes through a chunk's blocks, away from the tokens that the current block is paired with.
template <bool kForward>
class BlockSweep {
 public:
  // `reach` is the decay from the state to the first block's edge.
  __device__ __forceinline__ BlockSweep(const HalfDecays& halves, PerRow reach)
      : halves_(halves), reach_(reach) {}

  static __device__ __forceinline__ constexpr int block_at(int step) {
    return kForward ? step : kChunkBlocks - 1 - step;
  }

  // A product with the state, brought to the block's edge.
  [[nodiscard]] __device__ __forceinline__ Block to_edge(Block sum) {
#pragma unroll
    for (int element = 0; element < 8; ++element) {
      sum[element] *= reach_.of(element);
    }
    return sum;
  }

  // From the edge to each subchunk's reference point.
  [[nodiscard]] __device__ __forceinline__ Block to_references(Block sum, int step) const {
#pragma unroll
    for (int element = 0; element < 8; ++element) {
      const float near = near_half(step, element / 2 % 2);
      sum[element] *= element / 4 == kNear ? near : near * near * far_half(step, element / 2 % 2);
    }
    return sum;
  }

  // Adds the pairs with the blocks already passed, at the edge.
  __device__ __forceinline__ void add_passed(Block& sum, const Left<1> (&operands)[kChunkBlocks],
                                             const Packed<1>& matrix, int step) const {
#pragma unroll
    for (int passed = 0; passed < step; ++passed) {
      add_product(sum, operands[block_at(passed)], pairs(matrix, step, passed));
    }
  }

  // Adds the pairs within the block, at the reference points.
  __device__ __forceinline__ void add_own(Block& sum, const Left<1> (&operands)[kChunkBlocks],
                                          const Packed<1>& matrix, int step) const {
    const Right<1> own = pairs(matrix, step, step);
    const Left<1>& operand = operands[block_at(step)];
    const Left<1> moved = to_far_subchunk(operand, step);
#pragma unroll
    for (int subchunk = 0; subchunk < 2; ++subchunk) {
      ptx::mma_16x8x16<Bf16>(sum.halves[subchunk],
                             (subchunk == kNear ? operand : moved).quarters[0],
                             own.quarters[0][2 * subchunk], own.quarters[0][2 * subchunk + 1]);
    }
  }

  // Brings the operands so far to the next block's edge.
  __device__ __forceinline__ void pass(Left<1> (&operands)[kChunkBlocks], int step) const {
    operands[block_at(step)] = to_far_subchunk(operands[block_at(step)], step);
#pragma unroll
    for (int passed = 0; passed <= step; ++passed) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        multiply(operands[block_at(passed)].quarters[0][quarter],
                 passed == step ? far_half(step, quarter % 2) : whole(step, quarter % 2));
      }
    }
  }

  __device__ __forceinline__ void leave(int step) {
    reach_.at[0] *= whole(step, 0);
    reach_.at[1] *= whole(step, 1);
  }

  [[nodiscard]] __device__ __forceinline__ PerRow reach() const { return reach_; }

 private:
  static constexpr int kNear = kForward ? 0 : 1;  // the subchunk at the edge

  [[nodiscard]] __device__ __forceinline__ float near_half(int step, int row) const {
    return halves_[2 * block_at(step) + kNear][row];
  }
  [[nodiscard]] __device__ __forceinline__ float far_half(int step, int row) const {
    return halves_[2 * block_at(step) + 1 - kNear][row];
  }
  [[nodiscard]] __device__ __forceinline__ float whole(int step, int row) const {
    const float half = near_half(step, row) * far_half(step, row);
    return half * half;
  }

  static __device__ __forceinline__ void multiply(uint32_t& pair, float factor) {
    pair = pair_bits(__hmul2(as_pair<Bf16>(pair), __float2bfloat162_rn(factor)));
  }

  // In two steps, since the product of the two halves may underflow where the result does not.
  [[nodiscard]] __device__ __forceinline__ Left<1> to_far_subchunk(Left<1> operand,
                                                                   int step) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      multiply(operand.quarters[0][2 * kNear + row], near_half(step, row));
      multiply(operand.quarters[0][2 * kNear + row], far_half(step, row));
    }
    return operand;
  }

  static __device__ __forceinline__ Right<1> pairs(const Packed<1>& matrix, int step, int passed) {
    if constexpr (kForward) {
      return matrix.block(step, passed).transposed();
    } else {
      return matrix.block(block_at(passed), block_at(step));
    }
  }

  const HalfDecays& halves_;
  PerRow reach_;
};

}  // namespace deltarule::detail::gpu::backward::sm90
