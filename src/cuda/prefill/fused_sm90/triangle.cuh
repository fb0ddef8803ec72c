// The chunk's two lower-triangular matrices, T and P, as TF32 operands. bf16 is too coarse for
// their products when keys are similar, and fp16 would need a range guard on every operand.
#pragma once

#include "cuda/prefill/fused_sm90/tiles.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// TF32 truncates, which shrinks an operand by 2^-11 / (2 ln 2) on average. This restores it.
inline constexpr float kTruncationGain = 1.00035F;

using Tf32Fragments = uint32_t[2 * kBlocks][4];

// A TF32 operand wants columns c and c + 4 where an accumulator has 2c and 2c + 1. A triangle
// stores its columns in that order too, so no value has to change threads. `entry(e)` must end in
// arithmetic: ptxas serialises the products around a plain move.
template <typename Entry>
__device__ __forceinline__ void arrange(Tf32Fragments& fragments, const Entry& entry) {
#pragma unroll
  for (int e = 0; e < 8 * kBlocks; ++e) {
    fragments[e / 4][e % 2 * 2 + e / 2 % 2] = __float_as_uint(entry(e));
  }
  ptx::pin(fragments);
}

// The left 32 columns of all rows, then the right 32 of the lower rows, swizzled as a panel is.
struct alignas(1024) Triangle {
  std::byte upper[kPanelBytes / 2];
  std::byte lower[kPanelBytes];

  // Of 16 of the 32 bytes that a row has in one half of the warp's block `index`.
  [[nodiscard]] __device__ __forceinline__ uint32_t offset(int index, int half,
                                                           const Lane& lane) const {
    const int row = lane.warp * kBlock + (lane.index & 7) + (lane.index >> 4) * 8;
    const uint32_t within = row * kRowBytes + ((lane.index >> 3 & 1) ^ (lane.index & 7)) * 16;
    return index / 2 * sizeof(upper) + (within ^ (index % 2 * 2 + half) * 32);
  }

  // Stores the block `index` of the warp's rows.
  __device__ __forceinline__ void store(int index, const float* block, const Lane& lane) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* four = block + 4 * half;
      ptx::store_matrices(ptx::shared_address(upper) + offset(index, half, lane),
                          {__float_as_uint(four[0]), __float_as_uint(four[1]),
                           __float_as_uint(four[2]), __float_as_uint(four[3])});
    }
  }

  // result (+)= left times this triangle's transpose.
  __device__ __forceinline__ void start_product(TokenBlocks& result, const Tf32Fragments& left,
                                                bool accumulate) const {
    const auto operand = ptx::Operand::at(ptx::shared_address(upper));
    const auto half = [&](int index) -> auto& {
      return *reinterpret_cast<float(*)[16]>(result + 16 * index);
    };
    ptx::wgmma_fence();
#pragma unroll
    for (int step = 0; step < 2 * kBlocks; ++step) {
      if (step < kBlocks) {
        ptx::wgmma_64x32_tf32(half(0), left[step], operand.advanced(column_step(step)),
                              accumulate || step > 0);
      }
      ptx::wgmma_64x32_tf32(
          half(1), left[step],
          operand.advanced(column_step(step) + (step < kBlocks ? sizeof(upper) : 0)),
          accumulate || step > 0);
    }
    ptx::wgmma_commit();
  }
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
