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

// G plus the logarithm of each row's factor. That of P makes up for its truncation and for R's.
template <typename Shape>
__device__ __forceinline__ RowPair row_exponents(float scale, Result result, Notes<Shape>& notes,
                                                 const Lane& lane) {
  RowPair exponents(notes.decay.sums, lane);
  const float factor =
      result == Result::kUpdate ? 0.0F : ptx::log2(scale * (kTruncationGain * kTruncationGain));
  exponents.rows[0] += factor;
  exponents.rows[1] += factor;
  return exponents;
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

template <typename Shape>
__device__ __forceinline__ bool normalises(const Arguments& arguments) {
  return Shape::kMayNormalise && arguments.problem.l2_norm;
}

// Issues K K^T or Q K^T. The norm of q needs the diagonal of Q Q^T first.
template <typename Shape>
__device__ __forceinline__ void start_gram(TokenSums& gram, bool with_itself, Result result,
                                           const Stage<Shape>& stage) {
  const auto keys = stage.tiles.rows_from(Tiles<Shape>::kKeys);
  const auto rows =
      result == Result::kUpdate ? keys : stage.tiles.rows_from(Tiles<Shape>::kQueries);
  issue_gram<typename Shape::Element, Shape::kSteps>(gram, rows, with_itself ? rows : keys);
}

// Completes -A or -P.
template <typename Shape>
__device__ __forceinline__ void weigh_gram(TokenSums& gram, const Arguments& arguments,
                                           Result result, const Stage<Shape>& stage,
                                           const Lane& lane) {
  RowPair exponents = row_exponents(arguments.scale, result, stage.notes, lane);
  TokenFactors columns;  // the first half comes during the product; there is no room for more
  constexpr int kHalf = kBlocks / 2;
  columns.load<0, kHalf>(stage.notes.decay.column_exponent, lane);
  sync_group(lane);  // frees the system from the chunk before
  await_products(gram);
  if (__builtin_expect(normalises<Shape>(arguments), 0)) {
    normalise(exponents, result, gram, stage.notes, lane.afresh());
    if (result == Result::kReadout) {
      start_gram(gram, false, result, stage);  // Q K^T
      await_products(gram);
    } else {
      stage.notes.exchanged.arrive();
    }
    stage.notes.exchanged.wait(stage.phase);
    columns.load<0, kHalf>(stage.notes.decay.column_exponent, lane.afresh());
  }
  columns.load<kHalf>(stage.notes.decay.column_exponent, lane);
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
  system.store(gram, lane);
  invert_corners(system.diagonal[lane.warp], lane);
  InverseRows inverse;
  invert(inverse, system, stage, lane);
  if (lane.warp == 0) {
    await_values(stage, lane);
  }
  pipeline.wait_consumed(number, Shape::kSolutions);
  store_inverse(stage.solution.update, inverse, lane);
}

// To the other block, by the warpgroup that found it.
template <typename Shape>
__device__ __forceinline__ void send_result(Result result, const Stage<Shape>& stage,
                                            const Lane& lane) {
  sync_group(lane);  // the whole result is stored
  if (lane.warp != 0 || !ptx::elect_one()) {
    return;
  }
  Notes<Shape>& notes = stage.notes;
  const auto send = [&](const auto& object) { other_block().copy(object, notes.prepared); };
  const bool solves = result == Result::kUpdate;
  send(solves ? stage.solution.update : stage.solution.readout);
  send(solves ? notes.scales.key_scale : notes.scales.query_scale);
  if (solves) {
    send(notes.decay.end);
  }
}

// Returns false if there is no such chunk.
template <typename Shape>
__device__ __forceinline__ bool await_chunk(const Stage<Shape>& stage) {
  stage.notes.loaded.wait(stage.phase);
  const Chunk chunk = stage.notes.chunk;
  if (__builtin_expect(chunk.count == kChunk, 1)) {
    return true;
  }
  if (chunk.has(Chunk::kNoMore)) {
    return false;
  }
  zero_key_tail(chunk.count, stage);
  return true;
}

template <typename Shape>
__device__ __forceinline__ bool is_needed(Result result, const Chunk& chunk) {
  return result == Result::kUpdate || !is_silent<Shape>(chunk);
}

// Takes a Gram matrix that is issued to where the state reads T or P.
template <typename Shape>
__device__ __forceinline__ void complete_result(TokenSums& gram, const Arguments& arguments,
                                                Pipeline<Shape>& pipeline, uint32_t number,
                                                Result result, const Lane& lane) {
  const Stage<Shape> stage = pipeline.stage(number);
  weigh_gram(gram, arguments, result, stage, lane.afresh());
  store_result(gram, pipeline, number, result, lane.afresh());
  stage.hand_over();
  if constexpr (Shape::kTakesTurns) {
    send_result(result, stage, lane);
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
    const Result result = result_in_turn<Shape>(number, lane);
    const Stage<Shape> stage = pipeline.stage(number);
    if (is_needed<Shape>(result, stage.notes.chunk)) {
      TokenSums gram;
      start_gram(gram, normalises<Shape>(arguments), result, stage);
      complete_result(gram, arguments, pipeline, number, result, lane);
    } else {
      stage.hand_over();
    }
  }
}

// The same with the layer. A result can be stored only once this block's last chunk is consumed, so
// that one's outputs are then ready. They are normalised while the next Gram matrix is on its way.
template <typename Shape>
__device__ __forceinline__ void prepare_and_normalise(const Arguments& arguments,
                                                      Pipeline<Shape>& pipeline, const Lane& lane) {
  constexpr uint32_t kTurn = Shape::kClusterBlocks;
  PreparersShare share(arguments, lane);
  OutputPlace taken;  // of the chunk two turns ago, which is in `share`
  OutputPlace last;
  bool exists = true;
  for (uint32_t number = Shape::own_panel();; number += kTurn) {
    const Stage<Shape> stage = pipeline.stage(number);
    const Result result = result_in_turn<Shape>(number, lane);
    const bool existed = exists;
    exists = exists && await_chunk(stage);
    const Chunk chunk = exists ? stage.notes.chunk : Chunk{};
    TokenSums gram;
    start_gram(gram, false, result, stage);  // wanted or not, so that the norm has one place
    if (taken.count > 0) {
      share.free_place(pipeline.stage(number - 2 * kTurn), lane.afresh());
      share.store(taken, lane.afresh());
    }
    share.load_gates(last, lane.afresh());
    if (exists && is_needed<Shape>(result, chunk)) {
      complete_result(gram, arguments, pipeline, number, result, lane);
    } else {
      await_products(gram);
      if (!existed) {
        return;
      }
      if (exists) {
        stage.hand_over();
      }
    }
    share.load_outputs(pipeline.stage(number - kTurn), last, lane.afresh());
    taken = last;
    last = OutputPlace::of(chunk);
  }
}

// In a block of a whole head, the same warps also produce. The first turns have no chunk, and their
// products are thrown away, so that each step has one place.
template <typename Shape>
__device__ __forceinline__ void prepare_and_produce(const Arguments& arguments,
                                                    Pipeline<Shape>& pipeline, Lane lane) {
  for (int32_t number = Steps<Shape>::kFirstNumber;; ++number) {
    lane.warp = ptx::opaque(lane.warp);
    const Result result = result_in_turn<Shape>(number, lane);
    const Stage<Shape> stage = pipeline.stage(number);
    const Steps<Shape> steps(arguments, pipeline, number);
    const bool exists = number >= 0 && await_chunk(stage);
    TokenSums gram;
    start_gram(gram, normalises<Shape>(arguments), result, stage);
    result == Result::kReadout ? steps.during_readout(lane.afresh()) : steps.during_update();
    if (__builtin_expect(exists, 1)) {
      complete_result(gram, arguments, pipeline, number, result, lane);
    } else {
      await_products(gram);
      if (number >= 0) {
        if (result == Result::kReadout) {
          steps.drain(lane.afresh());
        }
        return;
      }
      sync_group(lane);
    }
    result == Result::kReadout ? steps.after_readout(lane.afresh())
                               : steps.after_update(lane.afresh());
    if (__builtin_expect(number < -1, 0)) {
      sync_preparers<Shape>();  // later chunks have a stage's barrier for this
    }
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
