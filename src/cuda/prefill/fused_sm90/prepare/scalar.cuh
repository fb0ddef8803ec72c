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
#include "cuda/prefill/fused_sm90/producer/steps.cuh"
#include "cuda/ptx/opaque.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// What a warpgroup finds of a chunk. Its Gram matrix has the keys in its rows, or the queries.
enum class Result : uint8_t { kUpdate, kReadout };

// G plus the logarithm of each row's factor. A negative beta puts NaN in its row of A, and the
// inverse then asks for the token loop.
template <typename Shape>
__device__ __forceinline__ RowPair row_exponents(float scale, Result result, Notes<Shape>& notes,
                                                 const Lane& lane) {
  const RowPair sums(notes.decay.sums, lane);
  RowPair factors(notes.scales.beta, lane);
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const float factor = result == Result::kUpdate ? factors.rows[row] * (1 / kTruncationGain)
                                                   : scale * kTruncationGain;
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
__device__ __forceinline__ void weighted_gram(TokenSums& gram, const Arguments& arguments,
                                              Result result, const Stage<Shape>& stage,
                                              const Lane& lane) {
  using Element = typename Shape::Element;
  ChunkPanel& keys = stage.tiles.keys[0];
  ChunkPanel& rows = result == Result::kUpdate ? keys : stage.tiles.queries[0];

  // K K^T or Q K^T. The norm of q needs the diagonal of Q Q^T first.
  const bool normalises = Shape::kMayNormalise && arguments.problem.l2_norm;
  issue_gram<Element, Shape::kSteps>(gram, rows, normalises ? rows : keys);
  RowPair exponents = row_exponents(arguments.scale, result, stage.notes, lane);
  TokenFactors columns;  // the first half comes during the product; there is no room for more
  const auto load_columns = [&](int half, const Lane& own) {
#pragma unroll
    for (int block = half * kBlocks / 2; block < (half + 1) * kBlocks / 2; ++block) {
      columns.blocks[block] = stage.notes.decay.column_exponent.of_block(block, own);
    }
  };
  load_columns(0, lane);
  sync_group(lane);  // frees the system from the chunk before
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
    load_columns(0, lane.afresh());
  }
  load_columns(1, lane);
  // The blocks past the diagonal are weighed too, since that spares the branches. A plain product
  // would leave the sign to an instruction of its own.
#pragma unroll
  for (int e = 0; e < TokenSums::kEntries; ++e) {
    gram[e] = fmaf(-gram[e], ptx::exp2(exponents.rows[e / 2 % 2] + columns[e]), 0.0F);
  }
  pin(gram);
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
__device__ __forceinline__ void prepare_chunk(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                              uint32_t number, Result result, const Lane& lane) {
  const Stage<Shape> stage = pipeline.stage(number);
  const Chunk chunk = stage.notes.chunk;
  zero_key_tail(chunk.count, stage, lane);
  const bool wanted = result == Result::kUpdate || !is_silent<Shape>(chunk);
  if (wanted) {
    TokenSums gram;
    weighted_gram(gram, arguments, result, stage, lane.afresh());
    store_result(gram, pipeline, number, result, lane.afresh());
  }
  stage.hand_over();
  if (Shape::kTakesTurns && wanted) {
    sync_group(lane);  // the whole result is stored
    if (lane.warp == 0 && ptx::elect_one()) {
      send_result(result, stage);
    }
  }
}

// T takes longer than P, so the two warpgroups swap after each chunk.
template <typename Shape>
__device__ __forceinline__ Result result_in_turn(uint32_t number, const Lane& lane) {
  const bool solves = Shape::kSummarises || static_cast<int>(number / Shape::kClusterBlocks % 2) ==
                                                lane.group - Shape::kStateGroups;
  return solves ? Result::kUpdate : Result::kReadout;
}

template <typename Shape>
__device__ __forceinline__ void prepare_in_turn(const Arguments& arguments,
                                                Pipeline<Shape>& pipeline, const Lane& lane) {
  for (uint32_t number = Shape::own_panel(); await_chunk(pipeline.stage(number));
       number += Shape::kClusterBlocks) {
    prepare_chunk(arguments, pipeline, number, result_in_turn<Shape>(number, lane), lane.afresh());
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
      prepare_chunk(arguments, pipeline, number, result_in_turn<Shape>(number, lane),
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

// In a block of a whole head, the warpgroup whose turn it is to find P also produces.
template <typename Shape>
__device__ __forceinline__ void prepare_and_produce(const Arguments& arguments,
                                                    Pipeline<Shape>& pipeline, Lane lane) {
  constexpr uint32_t kAhead = Shape::kStages - 1;
  for (uint32_t ahead = 0;; ++ahead) {
    lane.warp = ptx::opaque(lane.warp);
    const Result result = result_in_turn<Shape>(ahead, lane);
    const int stepped = kStepBarriers + static_cast<int>(ahead % 2);
    if (result == Result::kReadout) {
      take_step(arguments, pipeline, ahead, lane.afresh());
      ptx::arrive_threads(stepped, 2 * kGroupThreads);
    }
    bool ends = false;
    if (ahead >= kAhead) {
      if (await_chunk(pipeline.stage(ahead - kAhead))) {
        prepare_chunk(arguments, pipeline, ahead - kAhead, result, lane.afresh());
      } else {
        ends = true;
      }
    }
    if (result == Result::kUpdate) {
      ptx::sync_threads(stepped, 2 * kGroupThreads);  // this warpgroup takes the next steps
    }
    if (ends) {
      if (result == Result::kReadout && lane.warp == 0) {
        drain_stage(arguments, pipeline, ahead, lane.afresh());
      }
      return;
    }
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
