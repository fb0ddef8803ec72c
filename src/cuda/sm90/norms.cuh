// The fused L2 norm. q and k stay as they came, and their norms join the fp32 scales.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace deltarule::detail::sm90 {

// The token whose scales this thread works out: a quad's first two threads take its two rows.
__device__ __forceinline__ int own_token(const Lane& lane) {
  return lane.warp * kBlock + lane.row() + lane.index % 2 * 8;
}

// The values of the quad's two tokens, in every thread.
struct RowPair {
  float rows[2];

  __device__ __forceinline__ RowPair(float own)
      : rows{__shfl_sync(kFullWarp, own, 0, 4), __shfl_sync(kFullWarp, own, 1, 4)} {}
};

struct SquaredNorms {
  float key = 1.0F;
  float query = 1.0F;
};

// Of this thread's own token: the diagonals of two Gram matrices.
template <bool kOutputs, typename Shape>
__device__ __forceinline__ SquaredNorms squared_norms(const Stage<Shape>& stage, const Lane& lane) {
  constexpr int kTiles = kOutputs ? 2 : 1;
  float grams[kTiles][8] = {};
#pragma unroll 4
  for (int step = 0; step < kKeySteps; ++step) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      uint32_t rows[4];
      ptx::load_matrices(rows, lane.block(tile == 0 ? stage.tiles.keys[0] : stage.tiles.queries[0],
                                          lane.warp, step));
      multiply_block<typename Shape::Element, false>(grams[tile], rows, rows);
    }
  }
  const auto from_diagonal = [&](const float* gram) {
    const bool odd = lane.row() % 2 != 0;
    const float upper = __shfl_sync(kFullWarp, odd ? gram[1] : gram[0], lane.row() / 2, 4);
    const float lower = __shfl_sync(kFullWarp, odd ? gram[7] : gram[6], lane.row() / 2, 4);
    return (lane.index % 2 == 0 ? upper : lower) + static_cast<float>(kL2NormEpsilon);
  };
  return {from_diagonal(grams[0]), kOutputs ? from_diagonal(grams[kTiles - 1]) : 1.0F};
}

}  // namespace deltarule::detail::sm90
