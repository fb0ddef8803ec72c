// The producer for scalar gates, in a block that has a warpgroup for it. Each warp serves one
// stage.
#pragma once

#include "cuda/prefill/fused_sm90/layer/normalise_outputs.cuh"
#include "cuda/prefill/fused_sm90/producer/gates.cuh"
#include "cuda/prefill/fused_sm90/producer/tma.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

struct TokenGates {
  DecaySums decay;
  float2 beta;
};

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
      publish_betas(gates.beta, stage.notes, lane);
      publish_decays(gates.decay, arguments.scale, stage.notes, lane);
    }
  });
}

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
    TokenGates gates = {};
    if (own) {
      const Problem& problem = arguments.problem;
      const float2 beta = load_gate(problem.beta, chunk.erase_head, 1.0F, chunk, lane.afresh());
      gates = {read_decays(problem, chunk, lane.afresh()),
               activate_betas(beta, problem, chunk, lane.afresh())};
    }
    fill_stage(arguments, pipeline, number, own, gates, lane.afresh());
    if (chunk.has(Chunk::kNoMore)) {
      return;
    }
    if (!own) {
      receive_solution(stage, lane.afresh());
    }
  }
}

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
    if (!Shape::kSummarises && holds_outputs && arguments.saved_values.present()) {
      save_values(arguments, stage, lane.afresh());
    }
    if (!own) {
      receive_solution(stage, lane.afresh());
    }
    stage.notes.prepared.arrive();
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
