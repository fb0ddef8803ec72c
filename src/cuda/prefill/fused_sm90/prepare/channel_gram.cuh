// The Gram matrices under per-channel decay. For a pair of blocks, rows and columns both move to
// the start of the rows' block, which lies between them, so neither factor exceeds 1. Every move is
// by a power of two and so rounds nothing.
#pragma once

#include "cuda/prefill/fused_sm90/prepare/channel_fold.cuh"
#include "cuda/prefill/fused_sm90/prepare/solve.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// Powers of two for the panel's channels: lane l has those of channels 2l and 2l + 1.
class ChannelFactors {
 public:
  // The decay from a depth down to a deeper one.
  __device__ __forceinline__ ChannelFactors(uint32_t from, uint32_t to)
      : pair_(power_of_fall(to - from)) {}

  // Scales 16x16 blocks of the panel's columns number `step`.
  template <typename... Fragments>
  __device__ __forceinline__ void scale(int step, const Lane& lane, Fragments&... fragments) const {
    const uint32_t low = __shfl_sync(kFullWarp, pair_, 8 * step + (lane.index & 3));
    const uint32_t high = __shfl_sync(kFullWarp, pair_, 8 * step + 4 + (lane.index & 3));
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      ((fragments[pair] = multiply_bf16(fragments[pair], pair < 2 ? low : high)), ...);
    }
  }

 private:
  uint32_t pair_;
};

struct Grams {
  TokenBlocks keys;
  TokenBlocks queries;
};

// Over this block's channels. Also leaves the warp's queries and erasers decayed from the chunk's
// start, which is how the state meets them.
__device__ __forceinline__ void multiply_rows(Grams& grams, ChannelTiles& tiles,
                                              const ChannelDecay& decay, const Lane& lane) {
  const int panel = ptx::cluster_rank();
  grams = {};
  const auto depth = [&](int point) { return decay.depth[point][lane.index]; };
  const uint32_t start = lane.warp == 0 ? 0 : depth(2 * lane.warp - 1);
  const ChannelFactors to_start(0, start);
  const ChannelFactors to_middle(start, depth(2 * lane.warp));
  const ChannelFactors from_middles[] = {{depth(0), start}, {depth(2), start}, {depth(4), start}};
#pragma unroll 1
  for (int step = 0; step < kPanelSteps; ++step) {
    uint32_t erasers[4];
    uint32_t queries[4];
    uint32_t keys[2][4];
    const auto accumulate_block = [&](int block, const uint32_t(&columns)[4]) {
      multiply_block<Bf16, false>(grams.keys + 8 * block, erasers, columns);
      multiply_block<Bf16, false>(grams.queries + 8 * block, queries, columns);
    };
    ptx::load_matrices(erasers, lane.block(tiles.erasers[panel], lane.warp, step));
    ptx::load_matrices(queries, lane.block(tiles.queries[panel], lane.warp, step));
    ptx::load_matrices(keys[1], lane.block(tiles.keys[panel], lane.warp, step));
    ptx::load_matrices(keys[0], lane.block(tiles.keys[panel], 0, step));

    // The diagonal block waits in the last place, which only the last warp has a use for.
    accumulate_block(kBlocks - 1, keys[1]);
    to_middle.scale(step, lane, erasers, queries);
#pragma unroll
    for (int block = 0; block < kBlocks - 1; ++block) {
      if (block < lane.warp) {
        if (block + 1 < kBlocks - 1) {
          ptx::load_matrices(keys[(block + 1) % 2], lane.block(tiles.keys[panel], block + 1, step));
        }
        from_middles[block].scale(step, lane, keys[block % 2]);
        accumulate_block(block, keys[block % 2]);
      }
    }
    to_start.scale(step, lane, erasers, queries);
    ptx::store_matrices(lane.block(tiles.erasers[panel], lane.warp, step), erasers);
    ptx::store_matrices(lane.block(tiles.queries[panel], lane.warp, step), queries);
  }
#pragma unroll
  for (int e = 0; e < 8 * (kBlocks - 1); ++e) {
    if (e / 8 == lane.warp) {
      grams.keys[e] = grams.keys[8 * (kBlocks - 1) + e % 8];
      grams.queries[e] = grams.queries[8 * (kBlocks - 1) + e % 8];
    }
  }
}

// The same under mild decay, where the rows and columns are ready as they are.
__device__ __forceinline__ void multiply_panels(Grams& grams, const ChannelTiles& tiles) {
  const int panel = ptx::cluster_rank();
  start_gram<Bf16, kPanelSteps>(grams.keys, tiles.erasers[panel], tiles.keys[panel]);
  start_gram<Bf16, kPanelSteps>(grams.queries, tiles.queries[panel], tiles.keys[panel]);
  ptx::wgmma_wait<0>();
  ptx::pin(grams.keys);
  ptx::pin(grams.queries);
}

// Decays the warp's keys to the chunk's end, which is how they join the state.
__device__ __forceinline__ void decay_keys_to_end(ChannelTiles& tiles, const ChannelDecay& decay,
                                                  const Lane& lane) {
  const Panel& panel = tiles.keys[ptx::cluster_rank()];
  const ChannelFactors to_end(decay.depth[2 * lane.warp][lane.index],
                              decay.depth[2 * kBlocks - 1][lane.index]);
  uint32_t keys[kPanelSteps][4];
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    ptx::load_matrices(keys[step], lane.block(panel, lane.warp, step));
  }
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    to_end.scale(step, lane, keys[step]);
    ptx::store_matrices(lane.block(panel, lane.warp, step), keys[step]);
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
