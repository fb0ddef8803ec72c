// From a chunk's Gram matrices to T = (I + A)^-1 and P, where A is the strictly lower part of
// K K^T beta and P the causal Q K^T beta.
//
// T itself is never scaled. With one key repeated, its entries cancel in pairs, and they keep doing
// so only if TF32 holds the ones on the diagonal and the fp16 values beside them exactly.
#pragma once

#include "cuda/prefill/fused_sm90/pipeline.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// gram = rows keys^T, over kSteps times 16 channels.
template <typename Element, int kSteps, typename Rows>
__device__ __forceinline__ void issue_gram(TokenSums& gram, const Rows& rows, const Rows& keys) {
  ptx::wgmma_fence();
  issue_gemm_nt<Element, kSteps * kBlock>(gram, rows, keys);
  ptx::wgmma_commit();
}

// Stores the warp's rows, up to the diagonal.
__device__ __forceinline__ void store_rows(Triangle& triangle, const TokenSums& blocks,
                                           const Lane& lane) {
#pragma unroll
  for (int index = 0; index < kBlocks; ++index) {
    if (index == 0 || index <= lane.warp) {
      triangle.store(index, blocks.block(index), lane);
    }
  }
}

// Zeroes the diagonal block's entries above the diagonal.
__device__ __forceinline__ void make_causal(TokenSums& blocks, const Lane& lane) {
#pragma unroll
  for (int index = 0; index < kBlocks; ++index) {
    Block& block = blocks.block(index);
    const bool below = index < lane.warp && index < kBlocks - 1;
    const bool causal[2] = {below || lane.column() <= lane.row(),
                            below || lane.column() < lane.row()};
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      block[e] = causal[e] ? block[e] : 0.0F;
      block[4 + e] = below ? block[4 + e] : 0.0F;
      block[6 + e] = causal[e] ? block[6 + e] : 0.0F;
    }
  }
}

// The entries of a vector for this thread's two rows.
struct RowPair {
  float rows[2] = {};

  RowPair() = default;
  // From each thread's value for its own token.
  __device__ __forceinline__ explicit RowPair(float own)
      : rows{__shfl_sync(kFullWarp, own, 0, 4), __shfl_sync(kFullWarp, own, 1, 4)} {}
  __device__ __forceinline__ RowPair(TokenVector& vector, const Lane& lane) {
    const float* first = &vector[lane.row() & 7] + lane.warp * kBlock;
    rows[0] = first[0];
    rows[1] = first[&vector[8] - &vector[0]];
  }
};

// Completes the inverse, whose corners are inverted already.
template <typename Shape>
__device__ __forceinline__ void invert(InverseRows& inverse, System& system,
                                       const Stage<Shape>& stage, const Lane& lane) {
  inverse.start(system, lane);
  sync_group(lane);  // every warp's blocks of D and -D A' are in the system
  if (!inverse.finish(system, lane)) {
    stage.request_token_loop();
  }
}

__device__ __forceinline__ void store_inverse(Triangle& update, InverseRows& inverse,
                                              const Lane& lane) {
  inverse.for_each_block(lane,
                         [&](int index, const Block& block) { update.store(index, block, lane); });
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
