// The preparing role for scalar gates. Its warpgroups take the chunks in turn. Every factor of a
// Gram entry belongs to its row or its column, so one exponential of two terms applies them all.
#pragma once

#include "cuda/sm90/feeder.cuh"
#include "cuda/sm90/norms.cuh"
#include "cuda/sm90/solve.cuh"

namespace deltarule::detail::sm90 {

template <typename Element>
__device__ __forceinline__ void start_gram(TokenBlocks& gram, const Panel& rows,
                                           const Panel& keys) {
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kKeySteps; ++step) {
    ptx::wgmma_64x64<Element>(gram, rows.operand().advanced(column_step(step)),
                              keys.operand().advanced(column_step(step)), step > 0);
  }
  ptx::wgmma_commit();
}

struct RowExponents {
  RowPair system;
  RowPair readout;
};

template <typename Shape>
__device__ __forceinline__ RowExponents publish_scales(const SquaredNorms& squares, float scale,
                                                       Notes<Shape>& notes, const Lane& lane) {
  const int token = own_token(lane);
  const float decay = notes.decay.log2_decay[token];
  const float end = notes.decay.log2_decay[kChunk - 1];
  const float beta = notes.scales.beta[token];
  const float key_norm = -0.5F * ptx::log2(squares.key);
  const float query_factor = scale * ptx::rsqrt(squares.query);
  const RowExponents exponents{decay + (key_norm + ptx::log2(beta)),
                               decay + ptx::log2(query_factor * kTruncationGain)};
  __syncwarp();
  if (lane.index % 4 < 2) {
    notes.scales.beta[token] = beta * kTruncationGain;
    notes.scales.key_scale[token] = ptx::exp2(decay + key_norm);
    notes.scales.query_scale[token] = ptx::exp2(decay) * query_factor;
    notes.decay.column_exponent[token] = key_norm - decay;
    notes.decay.end_weight[token] = ptx::exp2(end - decay + key_norm);
  }
  return exponents;
}

template <bool kOutputs, typename Shape>
__device__ __forceinline__ void prepare_chunk(const Problem& problem, Pipeline<Shape>& pipeline,
                                              uint32_t number, const Lane& lane) {
  using Element = typename Shape::Element;
  const Stage<Shape> stage = pipeline.stage(number);
  System& system = pipeline.systems[lane.group - Shape::kStateGroups];
  const float* columns = stage.notes.decay.column_exponent;
  const Panel& keys = stage.tiles.keys[0];
  const SquaredNorms squares =
      problem.l2_norm ? squared_norms<kOutputs>(stage, lane) : SquaredNorms{};

  TokenBlocks gram;
  start_gram<Element>(gram, keys, keys);
  const RowExponents exponents =
      publish_scales(squares, static_cast<float>(problem.scale), stage.notes, lane);
  sync_group();
  ptx::wgmma_wait<0>();
  ptx::pin(gram);
  publish_system(system, gram, columns, lane, [&](float entry, int row, float column) {
    return -entry * ptx::exp2(exponents.system.rows[row] + column);
  });

  if constexpr (kOutputs) {
    start_gram<Element>(gram, stage.tiles.queries[0], keys);
  }
  invert_corners(system.diagonal[lane.warp], lane);
  ptx::wgmma_wait<0>();
  pipeline.wait_consumed(number, Shape::kSolutions);
  if constexpr (kOutputs) {
    ptx::pin(gram);
    publish_readout(stage.solution.readout, gram, columns, lane,
                    [&](float entry, int row, float column) {
                      return entry * ptx::exp2(exponents.readout.rows[row] + column);
                    });
  }
  publish_update(system, stage, lane);
  stage.hand_over();
}

template <typename Shape>
__device__ __forceinline__ void prepare_scalar(const Problem& problem, Pipeline<Shape>& pipeline,
                                               const Lane& place) {
  for (uint32_t number = place.group - Shape::kStateGroups;; number += Shape::kPrepareGroups) {
    const Lane lane = place.afresh();
    const Stage<Shape> stage = pipeline.stage(number);
    stage.notes.loaded.wait(stage.phase);
    if (stage.notes.chunk.has(Chunk::kNoMore)) {
      return;
    }
    zero_tail(stage, lane);
    if (stage.notes.chunk.has(Chunk::kSilent)) {
      prepare_chunk<false>(problem, pipeline, number, lane);
    } else {
      prepare_chunk<true>(problem, pipeline, number, lane);
    }
  }
}

}  // namespace deltarule::detail::sm90
