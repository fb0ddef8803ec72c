// The Gram matrices under per-channel decay. For a pair of blocks, rows and columns both move to
// the start of the rows' block, which lies between them, so neither factor exceeds 1. Every move is
// by a power of two and so rounds nothing.
#pragma once

#include "cuda/sm90/channel_fold.cuh"

namespace deltarule::detail::sm90 {

// One value for each of a fragment's two pairs of channels.
struct ChannelPairs {
  uint32_t low;
  uint32_t high;

  __device__ __forceinline__ static ChannelPairs depth(const ChannelDecay& decay, int point,
                                                       int step, const Lane& lane) {
    const uint2 pairs = decay.depth[point][step][lane.index & 3];
    return {pairs.x, pairs.y};
  }

  // The decay from this depth down to a deeper one.
  [[nodiscard]] __device__ __forceinline__ ChannelPairs decay_to(const ChannelPairs& deeper) const {
    return {power_of_fall(deeper.low - low), power_of_fall(deeper.high - high)};
  }

  __device__ __forceinline__ void scale(uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      fragment[pair] = multiply_bf16(fragment[pair], pair < 2 ? low : high);
    }
  }
};

struct Grams {
  TokenBlocks keys = {};
  TokenBlocks queries = {};
};

// Also leaves the warp's queries and erasers decayed from the chunk's start, which is how the state
// meets them.
template <typename Shape>
__device__ __forceinline__ void multiply_rows(Grams& grams, const Stage<Shape>& stage,
                                              const Lane& lane) {
  const ChannelDecay& decay = stage.notes.decay;
  Tiles<Shape>& tiles = stage.tiles;
#pragma unroll 1
  for (int step = 0; step < kKeySteps; ++step) {
    uint32_t erasers[4];
    uint32_t queries[4];
    uint32_t keys[4];
    const auto accumulate_block = [&](int block) {
      multiply_block<Bf16, false>(grams.keys + 8 * block, erasers, keys);
      multiply_block<Bf16, false>(grams.queries + 8 * block, queries, keys);
    };
    const auto scale_rows = [&](const ChannelPairs& factors) {
      factors.scale(erasers);
      factors.scale(queries);
    };
    const auto depth = [&](int point) { return ChannelPairs::depth(decay, point, step, lane); };
    constexpr ChannelPairs kSurface{0, 0};
    const ChannelPairs start = lane.warp == 0 ? kSurface : depth(2 * lane.warp - 1);
    const ChannelPairs to_middle = start.decay_to(depth(2 * lane.warp));
    ptx::load_matrices(erasers, lane.block(tiles.erasers[0], lane.warp, step));
    ptx::load_matrices(queries, lane.block(tiles.queries[0], lane.warp, step));
    ptx::load_matrices(keys, lane.block(tiles.keys[0], lane.warp, step));

    // The diagonal block waits in the last place, which only the last warp has a use for.
    accumulate_block(kBlocks - 1);
    scale_rows(to_middle);
#pragma unroll
    for (int block = 0; block < kBlocks - 1; ++block) {
      if (block < lane.warp) {
        ptx::load_matrices(keys, lane.block(tiles.keys[0], block, step));
        depth(2 * block).decay_to(start).scale(keys);
        accumulate_block(block);
      }
    }
    scale_rows(kSurface.decay_to(start));
    ptx::store_matrices(lane.block(tiles.erasers[0], lane.warp, step), erasers);
    ptx::store_matrices(lane.block(tiles.queries[0], lane.warp, step), queries);
  }
#pragma unroll
  for (int e = 0; e < 8 * (kBlocks - 1); ++e) {
    if (e / 8 == lane.warp) {
      grams.keys[e] = grams.keys[8 * (kBlocks - 1) + e % 8];
      grams.queries[e] = grams.queries[8 * (kBlocks - 1) + e % 8];
    }
  }
}

// Decays a block of keys to the chunk's end, which is how they join the state.
template <typename Shape>
__device__ __forceinline__ void decay_keys_to_end(int block, const Stage<Shape>& stage,
                                                  const Lane& lane) {
  const ChannelDecay& decay = stage.notes.decay;
#pragma unroll 2
  for (int step = 0; step < kKeySteps; ++step) {
    const uint32_t address = lane.block(stage.tiles.keys[0], block, step);
    uint32_t keys[4];
    ptx::load_matrices(keys, address);
    ChannelPairs::depth(decay, 2 * block, step, lane)
        .decay_to(ChannelPairs::depth(decay, 2 * kBlocks - 1, step, lane))
        .scale(keys);
    ptx::store_matrices(address, keys);
  }
}

}  // namespace deltarule::detail::sm90
