// The producer for scalar gates: each warp serves one stage, and sums its log decays.
#pragma once

#include "cuda/ops/gate_range.cuh"
#include "cuda/ops/gates.cuh"
#include "cuda/prefill/fused_sm90/layer/normalise_outputs.cuh"
#include "cuda/prefill/fused_sm90/producer/tma.cuh"
#include "cuda/tile/reduce.cuh"
#include "cuda/tile/row.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// Each lane takes tokens 2 * lane and 2 * lane + 1.
__device__ __forceinline__ float2 load_gate(const TokenView& view, int head, float absent,
                                            const Chunk& chunk, const Lane& lane) {
  if (!view.present() || chunk.count == 0) {
    return make_float2(absent, absent);
  }
  const int64_t start = chunk.offset(view, head);
  const int64_t offsets[] = {start + min(2 * lane.index, chunk.count - 1) * view.token_stride,
                             start + min(2 * lane.index + 1, chunk.count - 1) * view.token_stride};
  if (view.dtype == DELTARULE_F32) {
    const auto* data = static_cast<const float*>(view.data);
    return make_float2(data[offsets[0]], data[offsets[1]]);
  }
  const auto* data = static_cast<const uint16_t*>(view.data);
  const uint32_t pair = data[offsets[0]] | uint32_t{data[offsets[1]]} << 16U;
  return view.dtype == DELTARULE_BF16 ? unpack<Bf16>(pair) : unpack<Half>(pair);
}

__device__ __forceinline__ void prefetch_gate(const TokenView& view, int head, const Chunk& chunk,
                                              const Lane& lane) {
  const int shift = view.dtype == DELTARULE_F32 ? 2 : 1;
  const auto* first = static_cast<const char*>(view.data) + (chunk.offset(view, head) << shift);
#pragma unroll 1
  for (int token = lane.index; view.present() && token < chunk.count; token += 32) {
    ptx::prefetch_l2(first + (token * view.token_stride << shift));
  }
}

__device__ __forceinline__ float2 load_decays(const Problem& problem, const Chunk& chunk,
                                              const Lane& lane) {
  return load_gate(problem.g, chunk.decay_head, 0.0F, chunk, lane);
}

__device__ __forceinline__ float2 load_betas(const Problem& problem, const Chunk& chunk,
                                             const Lane& lane) {
  return load_gate(problem.beta, chunk.erase_head, 1.0F, chunk, lane);
}

__device__ __forceinline__ float2 activate_betas(float2 beta, const Problem& problem,
                                                 const Chunk& chunk, const Lane& lane) {
  if (problem.beta_activation != DELTARULE_BETA_IDENTITY && problem.beta.present()) {
#pragma unroll 1
    for (int token = 0; token < 2; ++token) {
      beta = make_float2(beta.y, erase_gate(problem, beta.x));
    }
  }
  return make_float2(2 * lane.index < chunk.count ? beta.x : 0.0F,
                     2 * lane.index + 1 < chunk.count ? beta.y : 0.0F);
}

__device__ __forceinline__ DecaySums sum_decays(float2 g, const Problem& problem,
                                                const Chunk& chunk, const Lane& lane) {
  // Deep enough to forget any state, and shallow enough for fp32 sums to keep the small decays.
  constexpr float kLog2Floor = -60.0F;
  if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY && chunk.count > 0) {
    const float rate = gate_rate(problem, chunk.decay_head);
    const float bias = load_parameter(problem.dt_bias, chunk.decay_head, 0);
#pragma unroll 1
    for (int token = 0; token < 2; ++token) {
      g = make_float2(g.y, log_decay(problem, g.x, rate, bias));
    }
  } else if (problem.g.present()) {
    g = make_float2(capped(problem, g.x), capped(problem, g.y));
  }
  const bool real[] = {2 * lane.index < chunk.count, 2 * lane.index + 1 < chunk.count};
  const float second_step = real[1] ? fmaxf(g.y * kLog2E, kLog2Floor) : 0.0F;
  const float first_step = real[0] ? fmaxf(g.x * kLog2E, kLog2Floor) : 0.0F;
  const float sum = prefix_sum(first_step + second_step, lane.index);
  return {{sum - second_step, sum},
          __shfl_sync(kFullWarp, sum, 31),
          g.x <= kLargestChunkedGate && g.y <= kLargestChunkedGate};
}

__device__ __forceinline__ TokenGates read_gates(const Problem& problem, const Chunk& chunk,
                                                 const Lane& lane) {
  const float2 g = load_decays(problem, chunk, lane);
  const float2 beta = load_betas(problem, chunk, lane);
  return {sum_decays(g, problem, chunk, lane), activate_betas(beta, problem, chunk, lane)};
}

template <typename Shape>
__device__ __forceinline__ void publish_gates(const TokenGates& gates, float scale,
                                              const Stage<Shape>& stage, const Lane& lane) {
  const auto put = [&](TokenVector& vector, const auto& entry) {
    vector.put_pair(2 * lane.index, entry(gates.decay.sums[0]), entry(gates.decay.sums[1]));
  };
  TokenScales& scales = stage.notes.scales;
  ScalarDecay& decay = stage.notes.decay;
  scales.beta.put_pair(2 * lane.index, gates.beta.x * kTruncationGain,
                       gates.beta.y * kTruncationGain);
  put(scales.key_scale, [](float sum) { return ptx::exp2(sum); });
  put(scales.query_scale, [&](float sum) { return ptx::exp2(sum) * scale; });
  put(decay.sums, [](float sum) { return sum; });
  put(decay.column_exponent, [](float sum) { return -sum; });
  put(decay.end.weight, [&](float sum) { return ptx::exp2(gates.decay.end - sum); });
  const bool in_range =
      __all_sync(kFullWarp, gates.decay.falls && gates.beta.x >= 0.0F && gates.beta.y >= 0.0F) != 0;
  if (lane.index == 0) {
    decay.end.whole = in_range && stage.notes.chunk.count > 0 ? ptx::exp2(gates.decay.end) : -1.0F;
  }
}

// Stands in for the preparing warpgroup, on a chunk that the other block prepares.
template <typename Shape>
__device__ __forceinline__ void receive_solution(const Stage<Shape>& stage, const Lane& lane) {
  Notes<Shape>& notes = stage.notes;
  notes.loaded.wait(stage.phase);
  await_values(stage, lane);
  if (const int count = notes.chunk.count; __builtin_expect(count < kChunk, 0)) {
    zero_rows(stage.tiles.keys, 2, count, lane.index, 32);
    zero_rows(stage.tiles.queries, 2, count, lane.index, 32);
    ptx::fence_async_proxy();
  }
  if (lane.index == 0) {
    constexpr uint32_t kReadoutBytes = sizeof(Triangle) + sizeof(notes.scales.query_scale);
    notes.prepared.expect_bytes(sizeof(Solution) + sizeof(notes.scales) + sizeof(notes.decay.end) -
                                (is_silent<Shape>(notes.chunk) ? kReadoutBytes : 0));
  }
  notes.prepared.arrive(Shape::kPreparers);
}

// Finds chunk `number` while its stage is still busy.
template <typename Shape>
__device__ __forceinline__ const Chunk& find_chunk(const Arguments& arguments,
                                                   Pipeline<Shape>& pipeline, uint32_t number,
                                                   const Lane& lane) {
  auto& scheduler = pipeline.stage(number).notes.scheduler;
  __syncwarp();
  if (lane.index == 0) {
    scheduler.advance(arguments, static_cast<int>(min(number + 1, uint32_t{Shape::kStages})));
  }
  __syncwarp();
  return scheduler.chunk;
}

// `own` says that this block prepares the chunk.
template <typename Shape>
__device__ __forceinline__ void fill_stage(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                           uint32_t number, bool own, const TokenGates& gates,
                                           const Lane& lane) {
  const Stage<Shape> stage = pipeline.stage(number);
  pipeline.wait_consumed(number, Shape::kStages);
  refill(arguments, stage, stage.notes.scheduler.chunk, lane, [&] {
    if (own) {
      publish_gates(gates, static_cast<float>(arguments.problem.scale), stage, lane);
    }
  });
}

// In place of filling, after the last chunk.
template <typename Shape>
__device__ __forceinline__ void drain_stage(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                            uint32_t number, const Lane& lane) {
  const Stage<Shape> stage = pipeline.stage(number);
  pipeline.wait_consumed(number, Shape::kStages);
  ptx::fence_async_proxy();
  store_output(arguments, stage, lane);
  if (ptx::elect_one()) {
    ptx::wait_box_stores();
  }
}

// In a block whose last warpgroup does nothing else.
template <typename Shape>
__device__ __forceinline__ void produce_in_turn(const Arguments& arguments,
                                                Pipeline<Shape>& pipeline, const Lane& lane) {
  const bool own = lane.warp % Shape::kClusterBlocks == Shape::own_panel();
  for (uint32_t number = lane.warp;; number += Shape::kStages) {
    const Stage<Shape> stage = pipeline.stage(number);
    const Chunk& chunk = find_chunk(arguments, pipeline, number, lane);
    if (ptx::elect_one()) {
      prefetch_tiles<Shape>(arguments.maps, chunk);
    }
    const TokenGates gates =
        own ? read_gates(arguments.problem, chunk, lane.afresh()) : TokenGates{};
    fill_stage(arguments, pipeline, number, own, gates, lane.afresh());
    if (chunk.has(Chunk::kNoMore)) {
      return;
    }
    if (!own) {
      receive_solution(stage, lane.afresh());
    }
  }
}

// A lane's two tokens of a gate, on their way.
struct RawGate {
  RawScalar tokens[2];

  __device__ __forceinline__ RawGate(const TokenView& view, int head, const Chunk& chunk,
                                     bool wanted, const Lane& lane) {
    const int row = 2 * lane.index;
    const int count = wanted ? chunk.count : 0;
    const int64_t first = narrow_offset(view, chunk.batch, chunk.row + row, head);
    tokens[0] = RawScalar(row_at(view.data, view.dtype, first), row < count);
    tokens[1] = RawScalar(row_at(view.data, view.dtype, add_stride(first, 1, view.token_stride)),
                          row + 1 < count);
  }
  [[nodiscard]] __device__ __forceinline__ float2 values() const {
    return {tokens[0].value(), tokens[1].value()};
  }
};

// The same with the layer. The warp finds its next chunk while the state runs this one.
template <typename Shape>
__device__ __forceinline__ void produce_with_layer(const Arguments& arguments,
                                                   Pipeline<Shape>& pipeline, const Lane& lane) {
  const Problem& problem = arguments.problem;
  const bool own = lane.warp % 2 == ptx::cluster_rank();
  uint32_t drained = 0;  // of this stage's chunks
  bool holds_outputs = false;
  for (uint32_t number = lane.warp;; number += Shape::kStages) {
    const Stage<Shape> stage = pipeline.stage(number);
    const Chunk& chunk = find_chunk(arguments, pipeline, number, lane);
    const RawGate g(problem.g, chunk.decay_head, chunk, own, lane.afresh());
    const RawGate beta(problem.beta, chunk.erase_head, chunk, own, lane.afresh());
    if (ptx::elect_one()) {
      prefetch_tiles<Shape>(arguments.maps, chunk);
    }
    TokenGates gates = {};
    if (own) {
      const float2 betas = problem.beta.present() ? beta.values() : make_float2(1.0F, 1.0F);
      gates = {sum_decays(g.values(), problem, chunk, lane.afresh()),
               activate_betas(betas, problem, chunk, lane.afresh())};
    }
    fill_stage(arguments, pipeline, number, own, gates, lane.afresh());
    if (holds_outputs) {
      stage.notes.normalised.wait(drained++);
      ptx::fence_async_proxy();
    }
    if (chunk.has(Chunk::kNoMore)) {
      return;
    }
    holds_outputs = OutputPlace::of(chunk).count > 0;
    load_values(arguments, stage, chunk);
    convolve_values<kChunk>(arguments, stage, 0, lane.afresh());
    if (!own) {
      receive_solution(stage, lane.afresh());
    }
    stage.notes.prepared.arrive();
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
