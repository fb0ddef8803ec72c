// The preparing role for scalar gates. Every factor of a Gram entry belongs to its row or its
// column, so one exponential of two terms applies them all.
//
// A stage is held from its load until it is consumed, so the time that a chunk spends here limits
// the whole kernel: one warpgroup finds T while another finds P. They run one copy of the code,
// since two would not fit the instruction cache beside the other roles.
#pragma once

#include "cuda/prefill/fused_sm90/layer/normalise_scalar.cuh"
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
__device__ __forceinline__ RowPair row_exponents(const Arguments& arguments, Result result,
                                                 Notes<Shape>& notes, const Lane& lane) {
  constexpr float kGainsExponent = 2 * (kTruncationGain - 1) * kLog2E;
  RowPair exponents(notes.decay.sums, lane);
  const float factor = result == Result::kUpdate ? 0.0F : arguments.scale_exponent + kGainsExponent;
  exponents.rows[0] += factor;
  exponents.rows[1] += factor;
  return exponents;
}

template <typename Shape>
__device__ __forceinline__ bool normalises(const Arguments& arguments) {
  return Shape::kAlwaysNormalises || (Shape::kMayNormalise && arguments.problem.l2_norm);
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

// Takes the norms from the rows' products with themselves, and puts that of this thread's own token
// into the scales. For P, it starts Q K^T. Returns once the keys' norms are there.
template <typename Shape>
__device__ __forceinline__ void normalise(RowPair& exponents, TokenSums& gram, Result result,
                                          const Stage<Shape>& stage, const Lane& lane) {
  Notes<Shape>& notes = stage.notes;
  const bool solves = result == Result::kUpdate;
  const bool owns = owns_token(lane);
  const int token = own_token(lane);
  float& scale = (solves ? notes.scales.key_scale : notes.scales.query_scale)[token];
  const float old_scale = owns ? scale : 0.0F;
  const float weight = owns && solves ? notes.decay.end.weight[token] : 0.0F;
  const float column = owns && solves ? notes.decay.column_exponent[token] : 0.0F;
  sync_group(lane);  // as in weigh_gram
  await_products(gram);
  const float square = own_square_in_row(gram, lane);
  if (!solves) {
    start_gram(gram, false, result, stage);
  }
  const float norm = inverse_norm(square);
  const float exponent = -0.5F * ptx::log2(squared_norm(square));
  if (owns) {
    scale = old_scale * norm;
  }
  if (owns && solves) {
    notes.decay.end.weight[token] = weight * norm;
    notes.decay.column_exponent[token] = column + exponent;
  }
  if (solves) {
    notes.exchanged.arrive();
  }
  const RowPair norms(exponent);
  exponents.rows[0] += norms.rows[0];
  exponents.rows[1] += norms.rows[1];
  notes.exchanged.wait(stage.phase);
}

// Completes -A or -P.
template <typename Shape>
__device__ __forceinline__ void weigh_gram(TokenSums& gram, const Arguments& arguments,
                                           Result result, const Stage<Shape>& stage,
                                           const Lane& lane) {
  RowPair exponents = row_exponents(arguments, result, stage.notes, lane);
  if (__builtin_expect(normalises<Shape>(arguments), 0)) {
    normalise(exponents, gram, result, stage, lane);
  }
  TokenFactors columns;  // the first half comes during the product; there is no room for more
  constexpr int kHalf = kBlocks / 2;
  columns.load<0, kHalf>(stage.notes.decay.column_exponent, lane);
  if (!normalises<Shape>(arguments)) {
    sync_group(lane);  // frees the system from the chunk before
  }
  await_products(gram);
  columns.load<kHalf>(stage.notes.decay.column_exponent, lane);
  // A plain product would leave the sign to an instruction of its own.
  const auto weigh_half = [&](int half) {
    constexpr int kEntries = TokenSums::kEntries / 2;
#pragma unroll
    for (int e = half * kEntries; e < (half + 1) * kEntries; ++e) {
      gram[e] = fmaf(-gram[e], ptx::exp2(exponents.rows[e / 2 % 2] + columns[e]), 0.0F);
    }
  };
  weigh_half(0);
  pin(gram);
  if (lane.warp >= kHalf) {  // more branches would cost more than the blocks that they skip
    weigh_half(1);
    __syncwarp();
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

template <typename Shape>
__device__ __forceinline__ Chunk await_chunk(const Stage<Shape>& stage) {
  Chunk chunk;
  if constexpr (Shape::kNotes > Shape::kStages) {  // it is known long before
    chunk = stage.notes.chunk;
    stage.notes.loaded.wait(stage.phase);
  } else {
    stage.notes.loaded.wait(stage.phase);
    chunk = stage.notes.chunk;
  }
  if (__builtin_expect(chunk.count < kChunk, 0) && !chunk.has(Chunk::kNoMore)) {
    zero_key_tail(chunk.count, stage);
  }
  return chunk;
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
  weigh_gram(gram, arguments, result, stage, lane.again());
  store_result(gram, pipeline, number, result, lane.again());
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
__device__ __forceinline__ void prepare_chunk(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                              uint32_t number, const Chunk& chunk,
                                              const Lane& lane) {
  const Result result = result_in_turn<Shape>(number, lane);
  const Stage<Shape> stage = pipeline.stage(number);
  if (is_needed<Shape>(result, chunk)) {
    TokenSums gram;
    start_gram(gram, normalises<Shape>(arguments), result, stage);
    complete_result(gram, arguments, pipeline, number, result, lane);
  } else {
    stage.hand_over();
  }
}

template <typename Shape>
__device__ __forceinline__ void prepare_in_turn(const Arguments& arguments,
                                                Pipeline<Shape>& pipeline, const Lane& lane) {
  for (uint32_t number = Shape::own_panel();; number += Shape::kClusterBlocks) {
    const Chunk chunk = await_chunk(pipeline.stage(number));
    if (chunk.has(Chunk::kNoMore)) {
      return;
    }
    prepare_chunk(arguments, pipeline, number, chunk, lane);
  }
}

// The same with the layer. A result can be stored only once this block's last chunk is consumed, so
// that one's outputs are then ready. They are normalised while the next keys are on their way.
template <typename Shape>
__device__ __forceinline__ void prepare_and_normalise(const Arguments& arguments,
                                                      Pipeline<Shape>& pipeline, const Lane& lane) {
  PreparersShare share(arguments, lane);
  OutputPlace last;
  for (uint32_t number = Shape::own_panel();; number += Shape::kClusterBlocks) {
    if (last.count > 0) {
      share.load_gates(last, lane.again());
    }
    const Chunk chunk = await_chunk(pipeline.stage(number));
    if (!chunk.has(Chunk::kNoMore)) {
      prepare_chunk(arguments, pipeline, number, chunk, lane);
    }
    if (last.count > 0) {
      share.normalise(pipeline.stage(number - Shape::kClusterBlocks), last, lane.again());
    }
    if (chunk.has(Chunk::kNoMore)) {
      return;
    }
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
    const bool exists = number >= 0 && !await_chunk(stage).has(Chunk::kNoMore);
    TokenSums gram;
    start_gram(gram, normalises<Shape>(arguments), result, stage);
    result == Result::kReadout ? steps.during_readout(lane.again())
                               : steps.during_update(lane.again());
    if (__builtin_expect(exists, 1)) {
      complete_result(gram, arguments, pipeline, number, result, lane);
    } else {
      await_products(gram);
      if (number >= 0) {
        if (result == Result::kReadout) {
          steps.drain(lane.again());
        }
        return;
      }
      sync_group(lane);
    }
    result == Result::kReadout ? steps.after_readout(lane.again())
                               : steps.after_update(lane.again());
    if (__builtin_expect(number < -1, 0)) {
      sync_preparers<Shape>();  // later chunks have a stage's barrier for this
    }
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
