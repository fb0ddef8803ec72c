// The preparing role for scalar gates. Every factor of a Gram entry belongs to its row or its
// column, so one exponential of two terms applies them all.
//
// A stage is held from its load until it is consumed, so the time that a chunk spends here limits
// the whole kernel: one warpgroup finds T while another finds P. They run one copy of the code,
// since two would not fit the instruction cache beside the other roles.
#pragma once

#include "cuda/prefill/fused_sm90/layer/normalise_outputs.cuh"
#include "cuda/prefill/fused_sm90/prepare/norms.cuh"
#include "cuda/prefill/fused_sm90/prepare/solve.cuh"
#include "cuda/prefill/fused_sm90/producer/scalar.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// What a warpgroup finds of a chunk. Its Gram matrix has the keys in its rows, or the queries.
enum class Result : uint8_t { kUpdate, kReadout };

// G plus the logarithm of each row's factor.
template <typename Shape>
__device__ __forceinline__ RowPair row_exponents(const Problem& problem, Result result,
                                                 Notes<Shape>& notes, const Lane& lane) {
  const RowPair sums(notes.decay.sums, lane);
  RowPair factors(notes.scales.beta, lane);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float factor = result == Result::kUpdate
                             ? factors.rows[row] * (1 / kTruncationGain)
                             : static_cast<float>(problem.scale) * kTruncationGain;
    factors.rows[row] = ptx::log2(factor) + sums.rows[row];
  }
  return factors;
}

// Puts the norm of this thread's own token, from the rows' products with themselves, into the
// scales.
template <typename Shape>
__device__ __forceinline__ void normalise(RowPair& exponents, Result result, const TokenSums& gram,
                                          Notes<Shape>& notes, const Lane& lane) {
  const int token = own_token(lane);
  const float norm = inverse_norm(own_square_in_row(gram, lane));
  const float exponent = ptx::log2(norm);
  if (lane.index % 4 < 2) {
    (result == Result::kUpdate ? notes.scales.key_scale : notes.scales.query_scale)[token] *= norm;
    if (result == Result::kUpdate) {
      notes.decay.end.weight[token] *= norm;
      notes.decay.column_exponent[token] += exponent;
    }
  }
  const RowPair norms(exponent);
  exponents.rows[0] += norms.rows[0];
  exponents.rows[1] += norms.rows[1];
}

// -A or -P.
template <typename Shape>
__device__ __forceinline__ void weighted_gram(TokenSums& gram, const Problem& problem,
                                              Result result, const Stage<Shape>& stage,
                                              const Lane& lane) {
  using Element = typename Shape::Element;
  ChunkPanel& keys = stage.tiles.keys[0];
  ChunkPanel& rows = result == Result::kUpdate ? keys : stage.tiles.queries[0];

  // K K^T or Q K^T. The norm of q needs the diagonal of Q Q^T first.
  const bool normalises = Shape::kMayNormalise && problem.l2_norm;
  issue_gram<Element, Shape::kSteps>(gram, rows, normalises ? rows : keys);
  RowPair exponents = row_exponents(problem, result, stage.notes, lane);
  sync_group();  // frees the system from the chunk before
  await_products(gram);
  if (__builtin_expect(normalises, 0)) {
    normalise(exponents, result, gram, stage.notes, lane.afresh());
    if (result == Result::kReadout) {
      issue_gram<Element, Shape::kSteps>(gram, rows, keys);  // Q K^T
      await_products(gram);
    } else {
      stage.notes.exchanged.arrive();
    }
    stage.notes.exchanged.wait(stage.phase);
  }
  weigh_all(gram, stage.notes.decay.column_exponent, lane.afresh(),
            [&](float entry, int row, float column) {
              return -entry * ptx::exp2(exponents.rows[row] + column);
            });
}

// A result waits in registers until its place is free, so that the place is soon filled again.
template <typename Shape>
__device__ __forceinline__ void store_result(TokenSums& gram, Pipeline<Shape>& pipeline,
                                             uint32_t number, Result result, const Lane& lane) {
  const Stage<Shape> stage = pipeline.stage(number);
  if (result == Result::kReadout) {
    make_causal(gram, lane);
    pipeline.wait_consumed(number, Shape::kSolutions);
    store_rows(stage.solution.readout, gram, lane);
    return;
  }
  System& system = pipeline.systems[lane.group - Shape::kStateGroups];
  store_rows(system, gram, lane);
  invert_corners(system.diagonal[lane.warp], lane);
  InverseRows inverse;
  invert(inverse, system, stage, lane);
  if (lane.warp == 0) {
    await_values(stage, lane);
  }
  pipeline.wait_consumed(number, Shape::kSolutions);
  store_inverse(stage.solution.update, inverse, lane);
}

// By one thread of the warpgroup that found it.
template <typename Shape>
__device__ __forceinline__ void send_result(Result result, const Stage<Shape>& stage) {
  Notes<Shape>& notes = stage.notes;
  const auto send = [&](const auto& object) { other_block().copy(object, notes.prepared); };
  const bool solves = result == Result::kUpdate;
  send(solves ? stage.solution.update : stage.solution.readout);
  send(solves ? notes.scales.key_scale : notes.scales.query_scale);
  if (solves) {
    send(notes.scales.beta);
    send(notes.decay.end);
  }
}

// Returns false if there is no such chunk.
template <typename Shape>
__device__ __forceinline__ bool await_chunk(const Stage<Shape>& stage) {
  stage.notes.loaded.wait(stage.phase);
  return !stage.notes.chunk.has(Chunk::kNoMore);
}

template <typename Shape>
__device__ __forceinline__ void prepare_chunk(const Problem& problem, Pipeline<Shape>& pipeline,
                                              uint32_t number, Result result, const Lane& lane) {
  const Stage<Shape> stage = pipeline.stage(number);
  const Chunk chunk = stage.notes.chunk;
  zero_key_tail(chunk.count, stage, lane);
  const bool wanted = result == Result::kUpdate || !is_silent<Shape>(chunk);
  if (wanted) {
    TokenSums gram;
    weighted_gram(gram, problem, result, stage, lane.afresh());
    store_result(gram, pipeline, number, result, lane.afresh());
  }
  stage.hand_over();
  if (Shape::kTakesTurns && wanted) {
    sync_group();  // the whole result is stored
    if (lane.warp == 0 && ptx::elect_one()) {
      send_result(result, stage);
    }
  }
}

// T takes longer than P, so the two warpgroups swap after each chunk.
template <typename Shape>
__device__ __forceinline__ Result result_in_turn(uint32_t number, const Lane& lane) {
  const bool solves =
      Shape::kSummarises || static_cast<int>(number / Shape::kClusterBlocks % 2) == lane.group - Shape::kStateGroups;
  return solves ? Result::kUpdate : Result::kReadout;
}

template <typename Shape>
__device__ __forceinline__ void prepare_in_turn(const Problem& problem, Pipeline<Shape>& pipeline,
                                                const Lane& lane) {
  for (uint32_t number = Shape::own_panel(); await_chunk(pipeline.stage(number));
       number += Shape::kClusterBlocks) {
    prepare_chunk(problem, pipeline, number, result_in_turn<Shape>(number, lane), lane.afresh());
  }
}

// The same with the layer. A result can be stored only once this block's last chunk is consumed, so
// that one's outputs are then ready for the norm.
template <typename Shape>
__device__ __forceinline__ void prepare_and_normalise(const Arguments& arguments,
                                                      Pipeline<Shape>& pipeline, const Lane& lane) {
  OutputPlace last;
  for (uint32_t number = Shape::own_panel();; number += Shape::kClusterBlocks) {
    const bool exists = await_chunk(pipeline.stage(number));
    const OutputPlace place = OutputPlace::of(pipeline.stage(number).notes.chunk);
    if (exists) {
      prepare_chunk(arguments.problem, pipeline, number, result_in_turn<Shape>(number, lane),
                    lane.afresh());
    }
    if (last.count > 0) {
      drain_and_normalise(arguments, last, pipeline.stage(number - Shape::kClusterBlocks),
                          lane.afresh());
    }
    if (!exists) {
      return;
    }
    last = place;
  }
}

// In a block of a whole head, which has no warpgroup left for a producer. The one that finds P has
// the time: before each chunk, its warps each take a later one a step further. A stage's own warp
// finds a chunk, sums its decays and fills the stage; the fourth warp reads beta.
template <typename Shape>
__device__ __forceinline__ void prepare_and_produce(const Arguments& arguments,
                                                    Pipeline<Shape>& pipeline, const Lane& lane) {
  static_assert(Shape::kStages == 3);
  const Problem& problem = arguments.problem;
  const Result result = lane.group == Shape::kStateGroups ? Result::kUpdate : Result::kReadout;
  uint32_t ahead = 0;
  const auto produces = [&](uint32_t behind) {
    return result == Result::kReadout && ahead >= behind &&
           static_cast<int>((ahead - behind) % Shape::kStages) == lane.warp;
  };
  for (;; ++ahead) {
    if (produces(0)) {
      const Chunk& chunk = find_chunk(arguments, pipeline, ahead, lane.afresh());
      prefetch_gate(problem.g, chunk.decay_head, chunk, lane.afresh());
      prefetch_gate(problem.beta, chunk.erase_head, chunk, lane.afresh());
    } else if (produces(1)) {
      const Chunk& chunk = pipeline.notes[lane.warp].scheduler.chunk;
      const Lane own = lane.afresh();
      pipeline.gates_ahead[lane.warp][own.index].decay =
          sum_decays(load_decays(problem, chunk, own), problem, chunk, own);
    } else if (produces(2)) {
      const TokenGates gates = pipeline.gates_ahead[lane.warp][lane.afresh().index];
      fill_stage(arguments, pipeline, ahead - 2, true, gates, lane.afresh());
    } else if (result == Result::kReadout && lane.warp == Shape::kStages && ahead >= 1) {
      const uint32_t index = (ahead - 1) % Shape::kStages;
      const Chunk& chunk = pipeline.notes[index].scheduler.chunk;
      const Lane own = lane.afresh();
      pipeline.gates_ahead[index][own.index].beta =
          activate_betas(load_betas(problem, chunk, own), problem, chunk, own);
    }
    if (result == Result::kReadout) {
      sync_group();  // each warp's step is there for the next
    }
    if (ahead >= 3) {
      if (!await_chunk(pipeline.stage(ahead - 3))) {
        break;
      }
      prepare_chunk(problem, pipeline, ahead - 3, result, lane.afresh());
    }
  }
  if (produces(1)) {
    drain_stage(arguments, pipeline, ahead - 1, lane.afresh());
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
