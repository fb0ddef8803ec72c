// One chunk of the state loop, on transposes, so that every result is the next product's register
// operand:
//
//     R = beta (V - exp(G) K S)    U = T R
//     O = exp(G) Q S + P U         S = exp(G_end) S + K^T exp(G_end - G) U
#pragma once

#include "cuda/prefill/fused_sm90/state/io.cuh"
#include "cuda/ptx/math.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

using TokenFragments = uint32_t[kBlocks][4];

// The keys after these stay zero.
template <typename Shape>
__device__ __forceinline__ auto& held_keys(State& state) {
  return reinterpret_cast<float(&)[8 * Shape::kSteps]>(state);
}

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

__device__ __forceinline__ void scale_keys(State& state, const ChannelDecay& decay,
                                           Vector<kGroupColumns> PanelDecay::*factors,
                                           const Lane& lane) {
#pragma unroll
  for (int panel = 0; panel < 2; ++panel) {
    scale_columns(*reinterpret_cast<TokenBlocks*>(state + 8 * kPanelSteps * panel),
                  decay.over_chunk[panel].*factors, lane);
  }
}

template <typename Shape>
__device__ __forceinline__ void decay_to_end(State& state, float whole_decay,
                                             const Notes<Shape>& notes, const Lane& lane) {
  if constexpr (Shape::kChannelDecay) {
    scale_keys(state, notes.decay, &PanelDecay::whole, lane);
  } else {
    scale_all(held_keys<Shape>(state), whole_decay);
  }
}

// A transposed load gives the registers of a fragment with the middle two swapped.
__device__ __forceinline__ constexpr int transposed_pair(int pair) {
  return pair / 2 + pair % 2 * 2;
}

template <typename Shape>
__device__ __forceinline__ void load_values(TokenFragments& values, bool has_values,
                                            const Stage<Shape>& stage, const Lane& lane) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    values[block][0] = values[block][1] = values[block][2] = values[block][3] = 0;
    if (has_values) {
      ptx::load_matrices<true>(values[block],
                               lane.block(stage.tiles.values[lane.group], block, lane.warp));
    }
  }
}

// This thread's entries of a vector, for a row of blocks.
struct Columns {
  float4 blocks[kBlocks];

  __device__ __forceinline__ void load(const TokenVector& vector, const Lane& lane) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      blocks[block] = vector.of_block(block, lane);
    }
  }
  __device__ __forceinline__ float operator[](int e) const { return of_element(blocks[e / 8], e); }
};

// K S becomes V - exp(G) K S.
template <typename Element>
__device__ __forceinline__ void subtract_from_values(TokenBlocks& stored,
                                                     const TokenFragments& values,
                                                     const Columns& key_scale) {
#pragma unroll
  for (int e = 0; e < 8 * kBlocks; ++e) {
    const float2 pair = unpack<Element>(values[e / 8][transposed_pair(e / 2 % 4)]);
    stored[e] = (e % 2 == 0 ? pair.x : pair.y) - key_scale[e] * stored[e];
  }
}

template <typename Element>
__device__ __forceinline__ void pack_weighted(TokenFragments& packed, const TokenBlocks& update,
                                              const Columns& weight) {
#pragma unroll
  for (int e = 0; e < 8 * kBlocks; e += 2) {
    packed[e / 8][e / 2 % 4] = pack<Element>(update[e] * weight[e], update[e + 1] * weight[e + 1]);
  }
  ptx::pin(packed);
}

template <typename Element, int kEntries>
__device__ __forceinline__ void start_writing(float (&state)[kEntries],
                                              const TokenFragments& update, const Panel& keys) {
  ptx::pin(state);
  ptx::wgmma_fence();
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    const ptx::Operand rows = keys.operand().advanced(block * kBlockRowBytes);
    if constexpr (kEntries == 8 * kKeySteps) {
      ptx::wgmma_64x128<Element>(state, update[block], rows);
    } else {
      ptx::wgmma_64x64_rows<Element>(state, update[block], rows, true);
    }
  }
  ptx::wgmma_commit();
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

// Per-channel decay is already in the keys, which leaves their norms. P then takes U with those.
template <typename Shape>
__device__ __forceinline__ const TokenVector& end_weights(const Notes<Shape>& notes) {
  if constexpr (Shape::kChannelDecay) {
    return notes.scales.key_scale;
  } else {
    return notes.decay.end_weight;
  }
}

// Returns false, with the state untouched, if fp16 cannot hold the chunk.
template <bool kOutputs, typename Shape>
__device__ __forceinline__ bool run_chunk(State& state, const Chunk& chunk, float whole_decay,
                                          const Stage<Shape>& stage, const Lane& lane) {
  using Element = typename Shape::Element;
  constexpr bool kMayOverflow = std::is_same_v<Element, Half>;
  // Working while a product runs takes up to 32 more registers.
  constexpr bool kRoomy = !kOutputs || Shape::kStateRegisters >= 224;
  constexpr bool kOverlaps = kOutputs && kRoomy;
  const TokenScales& scales = stage.notes.scales;

  uint32_t packed_state[Shape::kSteps][4];
  TokenBlocks stored;    // K S
  TokenBlocks recalled;  // Q S
  pack_blocks<Element>(packed_state, held_keys<Shape>(state));
  ptx::pin(packed_state);
  // The test always passes. Without a branch, ptxas sinks these multiplies to just before the
  // update, where they overlap nothing and cost registers.
  const auto decay_here = [&] {
    if (!chunk.has(Chunk::kNoMore)) {
      decay_to_end(state, whole_decay, stage.notes, lane);
    }
  };
  if constexpr (Shape::kChannelDecay) {  // its factors need the registers that the products take
    decay_here();
  }
  ptx::wgmma_fence();
  start_product<Element>(stored, packed_state, stage.tiles.erasing_keys());
  if constexpr (kOutputs) {
    start_product<Element>(recalled, packed_state, stage.tiles.queries[0]);
  }
  if constexpr (!kMayOverflow && !Shape::kChannelDecay) {
    decay_here();
  }
  TokenFragments values;
  Columns key_scale;
  const auto load_known = [&] {
    load_values(values, kOutputs || !chunk.has(Chunk::kTransition), stage, lane);
    key_scale.load(scales.key_scale, lane);
  };
  constexpr bool kLoadsEarly = kRoomy && !(kMayOverflow && Shape::kStateGroups == 2);
  if constexpr (kLoadsEarly) {
    load_known();
  }
  ptx::wgmma_wait<kOverlaps ? 1 : 0>();
  ptx::pin(stored);
  if constexpr (!kRoomy) {
    ptx::pin(recalled);
  }
  if constexpr (!kLoadsEarly) {
    load_known();
  }

  Tf32Fragments operand;
  TokenBlocks update;
  TokenBlocks output;
  subtract_from_values<Element>(stored, values, key_scale);
  Columns beta;
  beta.load(scales.beta, lane);
  arrange(operand,
          [&](int e) { return stored[e] * (Shape::kChannelGates ? kTruncationGain : beta[e]); });
  if constexpr (kOverlaps) {
    ptx::wgmma_wait<0>();
    ptx::pin(recalled);
  }
  stage.solution.update.start_product(update, operand, false);
  Columns query_scale;
  if constexpr (kOutputs) {
    if constexpr (!kOverlaps) {
      ptx::wgmma_wait<0>();
    }
    query_scale.load(scales.query_scale, lane);
#pragma unroll
    for (int e = 0; e < 8 * kBlocks; ++e) {
      output[e] = recalled[e] * query_scale[e];
    }
    ptx::pin(output);
  }
  Columns weight;
  constexpr bool kWeighsEarly = kRoomy || Shape::kChannelDecay;
  if constexpr (kWeighsEarly) {
    weight.load(end_weights(stage.notes), lane);
  }
  if constexpr (kRoomy) {
    ptx::wgmma_wait<0>();
  }
  ptx::pin(update);
  if constexpr (kOutputs) {
    arrange(operand, [&](int e) {
      return update[e] * (Shape::kChannelDecay ? weight[e] : -kTruncationGain);
    });
  }
  if constexpr (!kWeighsEarly) {
    weight.load(end_weights(stage.notes), lane);
  }
  if constexpr (kOverlaps) {
    stage.solution.readout.start_product(output, operand, true);
  }

  TokenFragments packed_update;
  pack_weighted<Element>(packed_update, update, weight);
  if constexpr (kOutputs && !kOverlaps) {
    stage.solution.readout.start_product(output, operand, true);
  }
  if constexpr (kMayOverflow) {
    ptx::wgmma_wait<0>();
    if (overflows(packed_update)) {
      return false;
    }
    decay_to_end(state, whole_decay, stage.notes, lane);
  }
  start_writing<Element>(held_keys<Shape>(state), packed_update, stage.tiles.keys[0]);
  if constexpr (kOutputs) {
    ptx::wgmma_wait<1>();
    ptx::pin(output);
    stage_output(output, stage, lane);
  }
  ptx::wgmma_wait<0>();
  ptx::pin(held_keys<Shape>(state));
  if constexpr (Shape::kChannelDecay) {
    scale_keys(state, stage.notes.decay, &PanelDecay::rest, lane);
  }
  return true;
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
