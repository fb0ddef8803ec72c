// The shapes of a chunk's tiles, and the vectors that scale their columns.
#pragma once

#include <cstdint>

#include "cuda/tile/warpgroup.cuh"
#include "plan/prefill_fused_cost.hpp"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kBlocks = kChunk / kBlock;
inline constexpr int kKeySteps = kHeadDim / kBlock;
inline constexpr int kPanelSteps = kPanelColumns / kBlock;
inline constexpr int kPanelBytes = Panels<kChunk>::kPanelBytes;
inline constexpr int kBlockRowBytes = Panels<kChunk>::kBlockRowBytes;

// 64 channels of a chunk's tokens.
using ChunkPanel = Panel<kChunk>;

// A warp's 16 rows of a matrix with a column for each token.
using TokenSums = Accumulator<kChunk>;

// A number for each column, ordered so that a thread's four of a block are one load.
template <int kColumns>
struct alignas(16) Vector {
  float entries[kColumns];

  __device__ __forceinline__ float& operator[](int column) {
    return entries[(column & ~14) | (column & 6) << 1 | (column & 8) >> 2];
  }
  // `column` is even.
  __device__ __forceinline__ void put_pair(int column, float first, float second) {
    *reinterpret_cast<float2*>(&(*this)[column]) = make_float2(first, second);
  }
  [[nodiscard]] __device__ __forceinline__ float4 of_block(int block, const Lane& lane) const {
    return reinterpret_cast<const float4*>(entries)[4 * block + (lane.index & 3)];
  }
};

using TokenVector = Vector<kChunk>;

// The one of a block's four column numbers that belongs to its element `e`.
__device__ __forceinline__ float of_element(const float4& columns, int e) {
  if (e % 8 < 4) {
    return e % 2 == 0 ? columns.x : columns.y;
  }
  return e % 2 == 0 ? columns.z : columns.w;
}

// This thread's entries of a TokenVector, held in registers and indexed as TokenSums are.
struct TokenFactors {
  float4 blocks[kBlocks];

  template <int kFirstBlock = 0, int kEndBlock = kBlocks>
  __device__ __forceinline__ void load(const TokenVector& vector, const Lane& lane) {
#pragma unroll
    for (int block = kFirstBlock; block < kEndBlock; ++block) {
      blocks[block] = vector.of_block(block, lane);
    }
  }
  __device__ __forceinline__ float operator[](int e) const { return of_element(blocks[e / 8], e); }
  __device__ __forceinline__ TokenFactors& operator*=(float factor) {
#pragma unroll
    for (float4& block : blocks) {
      block = {block.x * factor, block.y * factor, block.z * factor, block.w * factor};
    }
    return *this;
  }
};

// Watches fp16 pairs for infinities and NaNs, which alone survive a product with zero.
class FiniteWatch {
 public:
  __device__ __forceinline__ void see(const LeftFragment<Half>& fragment) {
#pragma unroll
    for (const uint32_t pair : fragment.quarters[0]) {
      sum_ = pair_bits(__hfma2(as_pair<Half>(pair), as_pair<Half>(0), as_pair<Half>(sum_)));
    }
  }
  [[nodiscard]] __device__ __forceinline__ bool tripped() const {
    return (sum_ & 0x7fff7fffU) != 0;
  }

 private:
  uint32_t sum_ = 0;
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
