// T = (I + A)^-1 for a strictly lower A of 64 rows, a warp for each 16. With D the inverse of the
// diagonal blocks and A' the other blocks of A, T = Y D where Y = I + Y (-D A'): a warp finds its
// rows of Y from right to left, and each result feeds its next product straight from registers.
//
// A product here waits behind the state's wgmma stream, so the order is the one with the fewest
// that depend on each other. All warps run one copy of the code, with zeros for what lies right of
// their diagonal.
#pragma once

#include "cuda/prefill/fused_sm90/tiles.cuh"
#include "cuda/tile/range_scale.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// A 16x16 block in fp16, as four 8x8 matrices in a fragment's order.
struct HalfBlock {
  uint4 rows[32];

  [[nodiscard]] __device__ __forceinline__ uint32_t address(const Lane& lane) const {
    return ptx::shared_address(rows + lane.index);
  }
  __device__ __forceinline__ void store(const Block& block, const Lane& lane) {
    const LeftFragment<Half> rounded = round_to<Half>(block);
    store_fragment(address(lane), rounded);
  }
  [[nodiscard]] __device__ __forceinline__ LeftFragment<Half> left(const Lane& lane) const {
    return load_left<Half>(address(lane));
  }
  [[nodiscard]] __device__ __forceinline__ RightFragment<Half> right(const Lane& lane) const {
    return load_right<Half>(address(lane));
  }
};

// A diagonal block: first the three 8x8 corners of -A's, and then D's.
union DiagonalBlock {
  enum Corner { kUpper, kBetween, kLower };
  float corners[3][8][8];
  HalfBlock inverse;
};

struct System {
  HalfBlock below[kBlocks * (kBlocks - 1) / 2];  // -A', and then -D A'
  DiagonalBlock diagonal[kBlocks];

  __device__ __forceinline__ HalfBlock* row(int index) { return below + index * (index - 1) / 2; }

  // Takes the warp's rows of -A. What lies on or above the diagonal is not read. Each condition
  // guards only stores, and so needs no branch.
  __device__ __forceinline__ void store(const TokenSums& blocks, const Lane& lane) {
    auto* pairs = reinterpret_cast<float2*>(diagonal[lane.warp].corners) + lane.index;
#pragma unroll
    for (int index = 0; index < kBlocks; ++index) {
      const Block& block = blocks.block(index);
      if (index == lane.warp) {
        pairs[32 * DiagonalBlock::kUpper] = make_float2(block[0], block[1]);
        pairs[32 * DiagonalBlock::kBetween] = make_float2(block[2], block[3]);
        pairs[32 * DiagonalBlock::kLower] = make_float2(block[6], block[7]);
      }
    }
    LeftFragment<Half> rounded[kBlocks - 1];
    round_entries(rounded, [&](int e) { return blocks[e]; });
    pin(rounded);
    const uint32_t first = row(lane.warp)->address(lane);
#pragma unroll
    for (int index = 0; index < kBlocks - 1; ++index) {
      if (index < lane.warp) {
        store_fragment(first + index * sizeof(HalfBlock), rounded[index]);
      }
    }
  }
};

// Substitution in fp32, a row for each lane. The quarters of the warp give the upper corner's
// inverse, the corner between times that inverse, zeros, and the lower corner's inverse.
__device__ __forceinline__ void substitute(float (&solved)[8], const DiagonalBlock& block,
                                           const Lane& lane) {
  const int quarter = lane.index >> 3;
  const int row = lane.index & 7;
  const auto load_row = [](float(&entries)[8], const float* source) {
    reinterpret_cast<float4*>(entries)[0] = reinterpret_cast<const float4*>(source)[0];
    reinterpret_cast<float4*>(entries)[1] = reinterpret_cast<const float4*>(source)[1];
  };
  const int one = quarter == 2 ? -1 : row;
#pragma unroll
  for (int column = 0; column < 8; ++column) {
    solved[column] = column == one ? 1.0F : 0.0F;
  }
  __syncwarp();
  if (quarter == 1) {
    load_row(solved, block.corners[DiagonalBlock::kBetween][row]);
  }
  const auto& corner = block.corners[quarter < 2 ? DiagonalBlock::kUpper : DiagonalBlock::kLower];
#pragma unroll
  for (int pivot = 7; pivot > 0; --pivot) {
    alignas(16) float entries[8];
    load_row(entries, corner[pivot]);
#pragma unroll
    for (int column = 0; column < pivot; ++column) {
      solved[column] += solved[pivot] * entries[column];
    }
  }
}

// Leaves those rows in the block, in fp16.
__device__ __forceinline__ void invert_corners(DiagonalBlock& block, const Lane& lane) {
  alignas(16) float solved[8];
  substitute(solved, block, lane);
  uint32_t pairs[4];
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    pairs[pair] = pack<Half>(solved[2 * pair], solved[2 * pair + 1]);
  }
  __syncwarp();
  block.inverse.rows[lane.index] = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
  __syncwarp();
}

// The lower corner's inverse times the corner between completes a block of D.
__device__ __forceinline__ LeftFragment<Half> join_corners(const HalfBlock& inverse,
                                                           const Lane& lane) {
  float between[4] = {};
  LeftFragment<Half> joined = inverse.left(lane);
  ptx::mma_16x8x16<Half>(between, {joined[3], 0, 0, 0}, inverse.right(lane)[1], 0);
  joined[1] = pack<Half>(between[0], between[1]);
  return joined;
}

// One warp's rows of T. A barrier of the warpgroup must come between `start` and `finish`.
class InverseRows {
 public:
  __device__ __forceinline__ void start(System& system, const Lane& lane) {
    HalfBlock& inverse = system.diagonal[lane.warp].inverse;
    HalfBlock* row = system.row(lane.warp);
    // Products with zeros, for the blocks past the diagonal, are cheaper than branches.
    RightFragment<Half> others[kBlocks - 1] = {};
#pragma unroll
    for (int block = 0; block < kBlocks - 1; ++block) {
      if (block < lane.warp) {
        others[block] = row[block].right(lane);
      }
    }
    diagonal_ = join_corners(inverse, lane);
#pragma unroll
    for (int block = 0; block < kBlocks - 1; ++block) {
      add_product(sums_[block], diagonal_, others[block]);  // -D A'
    }
    __syncwarp();
    reinterpret_cast<uint32_t*>(inverse.rows + 8)[lane.index] = diagonal_[1];
#pragma unroll
    for (int block = 0; block < kBlocks - 2; ++block) {
      if (block < lane.warp && lane.warp < kBlocks - 1) {
        row[block].store(sums_[block], lane);
      }
    }
  }

  // Returns false if T grows past fp16, as it can when keys are far from unit length.
  __device__ __forceinline__ bool finish(System& system, const Lane& lane) {
    FiniteWatch watch;
    watch.see(diagonal_);
    if (lane.warp > 0) {
#pragma unroll
      for (int block = kBlocks - 2; block >= 0; --block) {
        const LeftFragment<Half> solved = round_to<Half>(sums_[block]);  // of Y
        watch.see(solved);
#pragma unroll
        for (int earlier = block - 1; earlier >= 0; --earlier) {
          // Y += Y (-D A')
          add_product(sums_[earlier], solved, system.row(block)[earlier].right(lane));
        }
        sums_[block] = {};
        add_product(sums_[block], solved, system.diagonal[block].inverse.right(lane));  // T = Y D
      }
    }
    return !watch.tripped();
  }

  // Calls visit(index, block) for each block up to the diagonal.
  template <typename Visit>
  __device__ __forceinline__ void for_each_block(const Lane& lane, const Visit& visit) {
    Block diagonal;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float2 entries = unpack<Half>(diagonal_[pair]);
      diagonal[2 * pair] = entries.x;
      diagonal[2 * pair + 1] = entries.y;
    }
    visit(lane.warp, diagonal);
#pragma unroll
    for (int block = kBlocks - 2; block >= 0; --block) {
      if (block < lane.warp) {
        visit(block, sums_[block]);
      }
    }
  }

 private:
  LeftFragment<Half> diagonal_;
  Block sums_[kBlocks - 1];
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
