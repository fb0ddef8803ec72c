// The preparing role for scalar gates. Every factor of a Gram entry belongs to its row or its
// column, so one exponential of two terms applies them all.
//
// A stage is held from its load until it is consumed, so the time that a chunk spends here limits
// the whole kernel. Where there are two warpgroups, one finds T while the other finds P.
#pragma once

#include "cuda/sm90/feeder.cuh"
#include "cuda/sm90/norms.cuh"
#include "cuda/sm90/solve.cuh"

namespace deltarule::detail::sm90 {

enum Results : uint8_t { kUpdate = 1, kReadout = 2, kBothResults = 3 };

// G plus the logarithm of each row's factor.
__device__ __forceinline__ RowPair row_exponents(RowPair factors, ScalarDecay& decay,
                                                 const Lane& lane) {
  const RowPair columns(decay.column_exponent, lane);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    factors.rows[row] = ptx::log2(factors.rows[row]) - columns.rows[row];
  }
  return factors;
}

__device__ __forceinline__ void add_norm(RowPair& exponents, float own_norm) {
  const RowPair norms(ptx::log2(own_norm));
  exponents.rows[0] += norms.rows[0];
  exponents.rows[1] += norms.rows[1];
}

// These two put the norm of this thread's own token into the scales.
template <typename Shape>
__device__ __forceinline__ void normalise_queries(RowPair& exponents, const Stage<Shape>& stage,
                                                  const Lane& lane) {
  TokenBlocks gram;
  start_gram<typename Shape::Element>(gram, stage.tiles.queries[0], stage.tiles.queries[0]);
  ptx::wgmma_wait<0>();
  ptx::pin(gram);
  const float norm = inverse_norm(own_square_in_row(gram, lane));
  if (lane.index % 4 < 2) {
    stage.notes.scales.query_scale[own_token(lane)] *= norm;
  }
  add_norm(exponents, norm);
}

template <typename Shape>
__device__ __forceinline__ void normalise_keys(RowPair& exponents, const TokenBlocks& gram,
                                               Notes<Shape>& notes, const Lane& lane) {
  const int token = own_token(lane);
  const float norm = inverse_norm(own_square_in_row(gram, lane));
  if (lane.index % 4 < 2) {
    notes.scales.key_scale[token] *= norm;
    notes.decay.end_weight[token] *= norm;
    notes.decay.column_exponent[token] += ptx::log2(norm);
  }
  add_norm(exponents, norm);
}

// By one thread of the warpgroup that found it.
template <Results kResults, typename Shape>
__device__ __forceinline__ void send_result(const Stage<Shape>& stage) {
  Notes<Shape>& notes = stage.notes;
  if constexpr (kResults == kUpdate) {
    other_block().copy(stage.solution.update, notes.prepared);
    other_block().copy(notes.scales, notes.prepared);
    other_block().copy(notes.decay, notes.prepared);
  } else {
    other_block().copy(stage.solution.readout, notes.prepared);
  }
}

// `with_others` says whether another warpgroup takes the other result.
template <Results kResults, typename Shape>
__device__ __forceinline__ void prepare_chunk(const Problem& problem, Pipeline<Shape>& pipeline,
                                              uint32_t number, bool with_others, const Lane& lane) {
  using Element = typename Shape::Element;
  constexpr bool kSolves = (kResults & kUpdate) != 0;
  constexpr bool kReads = (kResults & kReadout) != 0;
  const Stage<Shape> stage = pipeline.stage(number);
  System& system = pipeline.systems[lane.group - Shape::kStateGroups];
  ScalarDecay& decay = stage.notes.decay;
  const Panel& keys = stage.tiles.keys[0];
  const auto sync_for_norms = [&] { with_others ? sync_preparers<Shape>() : sync_group(); };

  RowPair readout_rows;
  if constexpr (kReads) {
    readout_rows.rows[0] = readout_rows.rows[1] =
        static_cast<float>(problem.scale) * kTruncationGain;
    readout_rows = row_exponents(readout_rows, decay, lane);
    if (problem.l2_norm) {
      if constexpr (!kSolves) {
        sync_for_norms();
      }
      normalise_queries(readout_rows, stage, lane);
    }
  }

  TokenBlocks gram;
  if constexpr (kSolves) {
    start_gram<Element>(gram, keys, keys);
    RowPair rows(stage.notes.scales.beta, lane);
    rows.rows[0] *= 1 / kTruncationGain;
    rows.rows[1] *= 1 / kTruncationGain;
    rows = row_exponents(rows, decay, lane);
    // Frees the system from the chunk before, and the exponents for the norms.
    problem.l2_norm ? sync_for_norms() : sync_group();
    ptx::wgmma_wait<0>();
    ptx::pin(gram);
    if (problem.l2_norm) {
      normalise_keys(rows, gram, stage.notes, lane);
      sync_for_norms();
    }
    weigh_all(gram, decay.column_exponent, lane, [&](float entry, int row, float column) {
      return -entry * ptx::exp2(rows.rows[row] + column);
    });
    store_rows(system, gram, lane);
  }

  if constexpr (kReads) {
    start_gram<Element>(gram, stage.tiles.queries[0], keys);
  }
  if constexpr (kSolves) {
    invert_corners(system.diagonal[lane.warp], lane);
  } else if (problem.l2_norm) {
    sync_for_norms();
  }
  if constexpr (kReads) {
    ptx::wgmma_wait<0>();
    ptx::pin(gram);
    weigh_all(gram, decay.column_exponent, lane, [&](float entry, int row, float column) {
      return entry * ptx::exp2(readout_rows.rows[row] + column);
    });
    make_causal(gram, lane);
  }
  InverseRows inverse;
  if constexpr (kSolves) {
    invert(inverse, system, stage, lane);
    if (lane.warp == 0) {
      await_values(stage, lane);
    }
  }

  // Until here the results wait in registers, so that a solution's place is soon filled again.
  pipeline.wait_consumed(number, Shape::kSolutions);
  if constexpr (kSolves) {
    store_inverse(stage.solution.update, inverse, lane);
  }
  if constexpr (kReads) {
    store_rows(stage.solution.readout, gram, lane);
  }
  stage.hand_over();
  if constexpr (Shape::kTakesTurns) {
    sync_group();
    if (lane.warp == 0 && ptx::elect_one()) {
      send_result<kResults>(stage);
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void prepare_scalar(const Problem& problem, Pipeline<Shape>& pipeline,
                                               const Lane& place) {
  for (uint32_t number = Shape::own_panel();; number += Shape::kClusterBlocks) {
    const Lane lane = place.afresh();
    const Stage<Shape> stage = pipeline.stage(number);
    stage.notes.loaded.wait(stage.phase);
    const Chunk chunk = stage.notes.chunk;
    if (chunk.has(Chunk::kNoMore)) {
      return;
    }
    zero_key_tail(chunk.count, stage, lane);
    const bool silent = chunk.has(Chunk::kSilent);
    if constexpr (!Shape::kTakesTurns) {
      silent ? prepare_chunk<kUpdate>(problem, pipeline, number, false, lane)
             : prepare_chunk<kBothResults>(problem, pipeline, number, false, lane);
    } else if (static_cast<int>(number / 2 % 2) == lane.group - Shape::kStateGroups) {
      prepare_chunk<kUpdate>(problem, pipeline, number, !silent, lane);
    } else if (silent) {
      stage.hand_over();
    } else {
      prepare_chunk<kReadout>(problem, pipeline, number, true, lane);
    }
  }
}

}  // namespace deltarule::detail::sm90
