// The producer for scalar gates, in a block that has a warpgroup for it. Each warp serves one
// stage.
#pragma once

#include "cuda/prefill/fused_sm90/layer/gated_outputs.cuh"
#include "cuda/prefill/fused_sm90/producer/gates.cuh"
#include "cuda/prefill/fused_sm90/producer/tma.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// Stands in for the preparing warpgroup, on a chunk that the other block prepares.
template <typename Shape>
__device__ __forceinline__ void receive_solution(const Stage<Shape>& stage, const Lane& lane) {
  Notes<Shape>& notes = stage.notes;
  notes.loaded.wait(stage.phase);
  await_values(stage, lane);
  if (const int count = notes.chunk.count; __builtin_expect(count < kChunk, 0)) {
    zero_rows(stage.tiles.inputs[0], 4, count, lane.index, 32);
    ptx::fence_async_proxy();
  }
  if (lane.index == 0) {
    constexpr uint32_t kReadoutBytes = sizeof(Triangle) + sizeof(notes.scales.query_scale);
    constexpr uint32_t kUpdateBytes =
        sizeof(Triangle) + sizeof(notes.scales.key_scale) + sizeof(notes.decay.end);
    notes.prepared.expect_bytes(kUpdateBytes + (is_silent<Shape>(notes.chunk) ? 0 : kReadoutBytes));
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

// What a warp keeps for as long as its chunks are of one head.
template <typename Shape>
struct HeadConstants {
  int32_t head = -1;
  float2 rates = {};  // a_log and dt_bias
  ValueWeights weights;

  __device__ __forceinline__ void update(const Arguments& arguments, const Chunk& chunk,
                                         const Lane& lane) {
    if (__builtin_expect(chunk.head == head || chunk.count == 0, 1)) {
      return;
    }
    head = chunk.head;
    if constexpr (Shape::kLayer) {
      weights = ValueWeights(arguments, chunk, lane);
    } else {
      const RawScalar a_log(parameter_of(arguments.problem.a_log, chunk));
      const RawScalar dt_bias(parameter_of(arguments.problem.dt_bias, chunk));
      rates = {a_log.value(), dt_bias.value()};
    }
  }
};

// Starts the chunk's tiles on their way. `own` says that this block prepares it, and so needs its
// gates.
template <typename Shape>
__device__ __forceinline__ ScalarGateSums read_ahead(const Arguments& arguments, const Chunk& chunk,
                                                     HeadConstants<Shape>& constants, bool own,
                                                     const Lane& lane) {
  if (ptx::elect_one()) {
    prefetch_tiles<Shape>(arguments.maps, chunk);
  }
  constants.update(arguments, chunk, lane.afresh());
  if (!own) {
    return {};
  }
  const Lane here = lane.afresh();
  const TokenGates gates = Shape::kLayer
                               ? read_layer_gates(arguments, chunk, here)
                               : read_gates(arguments.problem, constants.rates, chunk, here);
  return sum_gates(gates, chunk.count, here);
}

template <typename Shape>
__device__ __forceinline__ void fill_stage(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                           uint32_t number, const Chunk& chunk, bool own,
                                           const ScalarGateSums& gates, const Lane& lane) {
  const Stage<Shape> stage = pipeline.stage(number);
  pipeline.wait_consumed(number, Shape::kStages);
  ptx::fence_async_proxy();  // for the state warpgroups' output too, which spares them the wait
  if (chunk.count > 0 && ptx::elect_one()) {
    load_keys(arguments, stage, chunk);
  }
  if constexpr (!Shape::kLayer) {
    store_output(arguments, stage, lane);
  }
  __syncwarp();
  copy_chunk(stage.notes.chunk, stage.notes.scheduler.chunk, lane);
  if (own) {
    publish_gates(gates, chunk.count, arguments.scale, stage.notes, lane);
  }
  stage.notes.loaded.arrive();
  if constexpr (!Shape::kLayer) {
    load_values(arguments, stage, chunk);
  }
  prefetch_state<Shape>(arguments, chunk);
}

template <typename Shape>
__device__ __forceinline__ void produce_in_turn(const Arguments& arguments,
                                                Pipeline<Shape>& pipeline, const Lane& lane) {
  const bool own = lane.warp % Shape::kClusterBlocks == Shape::own_panel();
  HeadConstants<Shape> constants;
  for (uint32_t number = lane.warp;; number += Shape::kStages) {
    const Stage<Shape> stage = pipeline.stage(number);
    const Chunk chunk = find_chunk(arguments, pipeline, number, lane);
    const ScalarGateSums gates = read_ahead(arguments, chunk, constants, own, lane);
    fill_stage(arguments, pipeline, number, chunk, own, gates, lane.afresh());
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
  const bool own = lane.warp % 2 == ptx::cluster_rank();
  uint32_t drained = 0;  // of this stage's chunks
  bool holds_outputs = false;
  HeadConstants<Shape> constants;
  for (uint32_t number = lane.warp;; number += Shape::kStages) {
    const Stage<Shape> stage = pipeline.stage(number);
    const Chunk chunk = find_chunk(arguments, pipeline, number, lane);
    const ScalarGateSums gates = read_ahead(arguments, chunk, constants, own, lane);
    fill_stage(arguments, pipeline, number, chunk, own, gates, lane.afresh());
    if (holds_outputs) {
      stage.notes.normalised.wait(drained++);
      ptx::fence_async_proxy();
    }
    if (chunk.has(Chunk::kNoMore)) {
      return;
    }
    holds_outputs = OutputPlace::of(chunk).count > 0;
    load_values(arguments, stage, chunk);
    if (chunk.count > 0) {
      convolve_values<kChunk>(arguments, constants.weights, stage, chunk, 0, lane.afresh());
    }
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
