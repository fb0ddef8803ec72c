// One chunk of the state loop, on transposes, so that every result is the next product's register
// operand:
//
//     R = V - exp(G) K S      U = T R
//     O = exp(G) Q S + P U    S = exp(G_end) S + K^T exp(G_end - G) U
#pragma once

#include "cuda/sm90/channel_fold.cuh"
#include "cuda/sm90/state_io.cuh"

namespace deltarule::detail::sm90 {

using TokenFragments = uint32_t[kBlocks][4];

template <typename Element, int kSteps>
__device__ __forceinline__ void start_product(TokenBlocks& result,
                                              const uint32_t (&left)[kSteps][4],
                                              const Panel& right) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::wgmma_64x64<Element>(result, left[step], right.operand().advanced(column_step(step)),
                              step > 0);
  }
  ptx::wgmma_commit();
}

template <typename Shape>
__device__ __forceinline__ void decay_to_end(State& state, const Notes<Shape>& notes,
                                             const Lane& lane) {
  if constexpr (Shape::kChannelDecay) {
#pragma unroll
    for (int strip = 0; strip < 2 * kKeySteps; ++strip) {
      const uint2 depths = notes.decay.depth[2 * kBlocks - 1][strip / 2][lane.index % 4];
      const float2 factors = unpack<Bf16>(power_of_fall(strip % 2 == 0 ? depths.x : depths.y));
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        state[4 * strip + e] *= e % 2 == 0 ? factors.x : factors.y;
      }
    }
  } else {
    scale_all(state, ptx::exp2(notes.decay.log2_decay[kChunk - 1]));
  }
}

// A transposed load gives the registers of a fragment with the middle two swapped.
__device__ __forceinline__ constexpr int transposed_pair(int pair) {
  return pair / 2 + pair % 2 * 2;
}

// Turns K S into R.
template <typename Shape>
__device__ __forceinline__ void subtract_from_values(TokenBlocks& stored, bool has_values,
                                                     const Stage<Shape>& stage, const Lane& lane) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    uint32_t values[4] = {};
    if (has_values) {
      ptx::load_matrices<true>(values,
                               lane.block(stage.tiles.values[lane.group], block, lane.warp));
    }
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const float2 value = unpack<typename Shape::Element>(values[transposed_pair(pair)]);
      const float2 scale = lane.columns_of(stage.notes.scales.key_scale, 2 * block + pair / 2);
      float* entries = stored + 8 * block + 2 * pair;
      entries[0] = value.x - scale.x * entries[0];
      entries[1] = value.y - scale.y * entries[1];
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void stage_output(const TokenBlocks& output, const Stage<Shape>& stage,
                                             const Lane& lane) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    uint32_t pairs[4];
    pack_block<typename Shape::Element>(pairs, output + 8 * block);
    ptx::store_matrices<true>(lane.block(stage.tiles.values[lane.group], block, lane.warp),
                              {pairs[0], pairs[2], pairs[1], pairs[3]});
  }
  ptx::fence_async_proxy();
}

// An S or U past fp16 shows as an infinity or a NaN in U.
__device__ __forceinline__ bool overflows(const TokenFragments& update) {
  FiniteWatch watch;
#pragma unroll
  for (const auto& fragment : update) {
    watch.see(fragment);
  }
  return ptx::sync_threads_any(group_barrier(), kGroupThreads, watch.tripped());
}

// Per-channel decay is already in the keys, which leaves their norms.
template <typename Shape>
__device__ __forceinline__ const float* end_weights(const Notes<Shape>& notes) {
  if constexpr (Shape::kChannelDecay) {
    return notes.scales.key_scale;
  } else {
    return notes.decay.end_weight;
  }
}

// Returns false, with the state untouched, if fp16 cannot hold the chunk.
template <bool kOutputs, typename Shape>
__device__ __forceinline__ bool run_chunk(State& state, const Stage<Shape>& stage,
                                          const Lane& lane) {
  using Element = typename Shape::Element;
  constexpr bool kMayOverflow = std::is_same_v<Element, Half>;
  // Forming an operand while the product before it runs takes up to 32 more registers.
  constexpr bool kOverlaps = kOutputs && Shape::kStateRegisters >= 224;
  Tiles<Shape>& tiles = stage.tiles;

  // The condition always holds. Without a branch, ptxas sinks these multiplies to just before the
  // update, where they overlap nothing and cost registers.
  const auto decay_here = [&] {
    if (stage.notes.chunk.count > 0) {
      decay_to_end(state, stage.notes, lane);
    }
  };

  uint32_t packed_state[kKeySteps][4];
  TokenBlocks residual;
  TokenBlocks recalled;  // Q S
  pack_blocks<Element>(packed_state, state);
  ptx::pin(packed_state);
  if constexpr (Shape::kChannelDecay) {
    decay_here();
  }
  ptx::wgmma_fence();
  start_product<Element>(residual, packed_state, tiles.erasing_keys());
  if constexpr (kOutputs) {
    start_product<Element>(recalled, packed_state, tiles.queries[0]);
  }
  if constexpr (!kMayOverflow && !Shape::kChannelDecay) {
    decay_here();
  }
  ptx::wgmma_wait<kOverlaps ? 1 : 0>();
  ptx::pin(residual);
  if constexpr (kOutputs && !kOverlaps) {
    ptx::pin(recalled);
  }

  WideFragments operand;
  TokenBlocks update;
  TokenBlocks output;
  subtract_from_values(residual, kOutputs || !stage.notes.chunk.has(Chunk::kTransition), stage,
                       lane);
  arrange(operand, residual);
  if constexpr (kOverlaps) {
    ptx::wgmma_wait<0>();
    ptx::pin(recalled);
  }
  stage.solution.update.start_product(update, operand, false);
  if constexpr (!kOverlaps) {
    ptx::wgmma_wait<0>();
  }
  if constexpr (kOutputs) {
#pragma unroll
    for (int e = 0; e < 8 * kBlocks; ++e) {
      const float2 scales = lane.columns_of(stage.notes.scales.query_scale, e / 4);
      output[e] = recalled[e] * (e % 2 == 0 ? scales.x : scales.y);
    }
    ptx::pin(output);
  }
  if constexpr (kOverlaps) {
    ptx::wgmma_wait<0>();
  }
  ptx::pin(update);
  if constexpr (kOutputs) {
    arrange(operand, update);
  }
  if constexpr (kOverlaps) {
    stage.solution.readout.start_product(output, operand, true);
  }

  TokenFragments packed_update;
  scale_columns(update, end_weights(stage.notes), lane);
  pack_blocks<Element>(packed_update, update);
  ptx::pin(packed_update);
  if constexpr (kOutputs && !kOverlaps) {
    stage.solution.readout.start_product(output, operand, true);
  }
  if constexpr (kMayOverflow) {
    ptx::wgmma_wait<0>();
    if (overflows(packed_update)) {
      return false;
    }
    decay_to_end(state, stage.notes, lane);
  }
  ptx::pin(state);
  ptx::wgmma_fence();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    ptx::wgmma_64x128<Element>(state, packed_update[block],
                               tiles.keys[0].operand().advanced(block * kBlockRowBytes));
  }
  ptx::wgmma_commit();
  if constexpr (kOutputs) {
    ptx::wgmma_wait<1>();
    ptx::pin(output);
    stage_output(output, stage, lane);
  }
  ptx::wgmma_wait<0>();
  ptx::pin(state);
  if constexpr (Shape::kChannelDecay) {
    scale_columns(state, stage.notes.decay.rest, lane);
  }
  return true;
}

}  // namespace deltarule::detail::sm90
