// The fused L2 norm. q and k stay as they came, and their norms join the fp32 scales.
#pragma once

#include "cuda/prefill/fused_sm90/pipeline.cuh"
#include "cuda/ptx/math.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// The token whose scales this thread works out: a quad's first two threads take its two rows.
__device__ __forceinline__ int own_token(const Lane& lane) {
  return lane.warp * kBlock + lane.row() + lane.index % 2 * 8;
}

// The squared length of this thread's own token, from the warp's diagonal block of a Gram matrix.
__device__ __forceinline__ float own_square(const float* block, const Lane& lane) {
  const bool odd = lane.row() % 2 != 0;
  const float upper = __shfl_sync(kFullWarp, odd ? block[1] : block[0], lane.row() / 2, 4);
  const float lower = __shfl_sync(kFullWarp, odd ? block[7] : block[6], lane.row() / 2, 4);
  return lane.index % 2 == 0 ? upper : lower;
}

__device__ __forceinline__ float own_square_in_row(const TokenBlocks& gram, const Lane& lane) {
  float block[8];
#pragma unroll
  for (int e = 0; e < 8 * kBlocks; ++e) {
    block[e % 8] = e < 8 || e / 8 == lane.warp ? gram[e] : block[e % 8];
  }
  return own_square(block, lane);
}

__device__ __forceinline__ float own_square_in_panel(const Panel& panel, const Lane& lane) {
  float block[8] = {};
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    uint32_t rows[4];
    ptx::load_matrices(rows, lane.block(panel, lane.warp, step));
    multiply_block<Bf16, false>(block, rows, rows);
  }
  return own_square(block, lane);
}

__device__ __forceinline__ float inverse_norm(float square) {
  return ptx::rsqrt(square + static_cast<float>(kL2NormEpsilon));
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
