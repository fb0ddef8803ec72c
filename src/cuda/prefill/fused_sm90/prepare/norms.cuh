// The fused L2 norm. q and k stay as they came, and their norms join the fp32 scales.
#pragma once

#include "cuda/ops/l2_norm.cuh"
#include "cuda/prefill/fused_sm90/pipeline.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// The first two threads of a quad have a token of their own.
__device__ __forceinline__ bool owns_token(const Lane& lane) { return (lane.index & 2) == 0; }

// The token whose scales this thread works out: a quad's first two threads take its two rows.
__device__ __forceinline__ int own_token(const Lane& lane) {
  return lane.warp * kBlock + lane.row() + lane.index % 2 * 8;
}

// The squared length of this thread's own token, from the warp's diagonal block of a Gram matrix.
__device__ __forceinline__ float own_square(const Block& block, const Lane& lane) {
  const bool odd = lane.row() % 2 != 0;
  const float upper = __shfl_sync(kFullWarp, odd ? block[1] : block[0], lane.row() / 2, 4);
  const float lower = __shfl_sync(kFullWarp, odd ? block[7] : block[6], lane.row() / 2, 4);
  return lane.index % 2 == 0 ? upper : lower;
}

__device__ __forceinline__ float own_square_in_row(const TokenSums& gram, const Lane& lane) {
  Block block;
#pragma unroll
  for (int e = 0; e < 8 * kBlocks; ++e) {
    block[e % 8] = e < 8 || e / 8 == lane.warp ? gram[e] : block[e % 8];
  }
  return own_square(block, lane);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
