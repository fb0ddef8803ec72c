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
  RowPair system;   // G + log2(r_k beta)
  RowPair readout;  // G + log2(r_q scale)
};

// As yet without the norms.
template <typename Shape>
__device__ __forceinline__ RowExponents row_exponents(float scale, Notes<Shape>& notes,
                                                      const Lane& lane) {
  const RowPair columns(notes.decay.column_exponent, lane);
  const RowPair beta(notes.scales.beta, lane);
  RowExponents rows;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    rows.system.rows[row] = ptx::log2(beta.rows[row] * (1 / kTruncationGain)) - columns.rows[row];
    rows.readout.rows[row] = ptx::log2(scale * kTruncationGain) - columns.rows[row];
  }
  return rows;
}

template <typename Shape>
__device__ __forceinline__ float query_square(const Stage<Shape>& stage, const Lane& lane) {
  TokenBlocks gram;
  start_gram<typename Shape::Element>(gram, stage.tiles.queries[0], stage.tiles.queries[0]);
  ptx::wgmma_wait<0>();
  ptx::pin(gram);
  return own_square_in_row(gram, lane);
}

// Puts the norms of this thread's own token into the scales.
template <typename Shape>
__device__ __forceinline__ void normalise(float key_square, float query_square, RowExponents& rows,
                                                   Notes<Shape>& notes, const Lane& lane) {
  const int token = own_token(lane);
  const float key_norm = inverse_norm(key_square);
  const float query_norm = inverse_norm(query_square);
  if (lane.index % 4 < 2) {
    notes.scales.key_scale[token] *= key_norm;
    notes.scales.query_scale[token] *= query_norm;
    notes.decay.end_weight[token] *= key_norm;
    notes.decay.column_exponent[token] += ptx::log2(key_norm);
  }
  const RowPair keys(ptx::log2(key_norm));
  const RowPair queries(ptx::log2(query_norm));
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    rows.system.rows[row] += keys.rows[row];
    rows.readout.rows[row] += queries.rows[row];
  }
}

template <bool kOutputs, typename Shape>
__device__ __forceinline__ void prepare_chunk(const Problem& problem, Pipeline<Shape>& pipeline,
                                              uint32_t number, const Lane& lane) {
  using Element = typename Shape::Element;
  const Stage<Shape> stage = pipeline.stage(number);
  System& system = pipeline.systems[lane.group - Shape::kStateGroups];
  ScalarDecay& decay = stage.notes.decay;
  const Panel& keys = stage.tiles.keys[0];

  const float square = kOutputs && problem.l2_norm ? query_square(stage, lane) : 1.0F;
  TokenBlocks gram;
  start_gram<Element>(gram, keys, keys);
  RowExponents rows = row_exponents(static_cast<float>(problem.scale), stage.notes, lane);
  sync_group();  // frees the system from the chunk before
  ptx::wgmma_wait<0>();
  ptx::pin(gram);
  if (problem.l2_norm) {
    normalise(own_square_in_row(gram, lane), square, rows, stage.notes, lane);
    sync_group();
  }
  weigh_all(gram, decay.column_exponent, lane, [&](float entry, int row, float column) {
    return -entry * ptx::exp2(rows.system.rows[row] + column);
  });
  store_rows(system, gram, lane);

  if constexpr (kOutputs) {
    start_gram<Element>(gram, stage.tiles.queries[0], keys);
  }
  invert_corners(system.diagonal[lane.warp], lane);
  if constexpr (kOutputs) {
    ptx::wgmma_wait<0>();
    ptx::pin(gram);
    weigh_all(gram, decay.column_exponent, lane, [&](float entry, int row, float column) {
      return entry * ptx::exp2(rows.readout.rows[row] + column);
    });
    make_causal(gram, lane);
  }
  InverseRows inverse;
  invert(inverse, system, stage, lane);
  if (lane.warp == 0) {
    await_values(stage, lane);
  }

  // Until here both results wait in registers, so that a solution's place is soon filled again.
  pipeline.wait_consumed(number, Shape::kSolutions);
  store_inverse(stage.solution.update, inverse, lane);
  if constexpr (kOutputs) {
    store_rows(stage.solution.readout, gram, lane);
  }
  stage.hand_over();
  if constexpr (Shape::kTakesTurns) {
    sync_group();
    if (lane.warp == 0 && ptx::elect_one()) {
      other_block().copy(stage.solution, stage.notes.prepared);
      other_block().copy(stage.notes.scales, stage.notes.prepared);
      other_block().copy(stage.notes.decay, stage.notes.prepared);
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void prepare_scalar(const Problem& problem, Pipeline<Shape>& pipeline,
                                               const Lane& place) {
  constexpr int kBlocksInTurn = Shape::kClusterBlocks;
  for (uint32_t number = (place.group - Shape::kStateGroups) * kBlocksInTurn + Shape::own_panel();;
       number += Shape::kPrepareGroups * kBlocksInTurn) {
    const Lane lane = place.afresh();
    const Stage<Shape> stage = pipeline.stage(number);
    stage.notes.loaded.wait(stage.phase);
    const Chunk chunk = stage.notes.chunk;
    if (chunk.has(Chunk::kNoMore)) {
      return;
    }
    zero_key_tail(chunk.count, stage, lane);
    if (chunk.has(Chunk::kSilent)) {
      prepare_chunk<false>(problem, pipeline, number, lane);
    } else {
      prepare_chunk<true>(problem, pipeline, number, lane);
    }
  }
}

}  // namespace deltarule::detail::sm90
