// The producer of a block with two state warpgroups, which has none left for it. The warps that are
// about to find P take one step each, and the longest of those delays them all.
#pragma once

#include "cuda/prefill/fused_sm90/producer/gates.cuh"
#include "cuda/prefill/fused_sm90/producer/tma.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

template <typename Shape>
__device__ __forceinline__ void look_ahead(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                           uint32_t number, const Lane& lane) {
  auto& scheduler = pipeline.notes[0].scheduler;
  if (lane.index == 0) {
    scheduler.advance(arguments, 1);
  }
  __syncwarp();
  const Chunk& chunk = scheduler.chunk;
  prefetch_gate(arguments.problem.g, chunk.decay_head, chunk, lane);
  prefetch_gate(arguments.problem.beta, chunk.erase_head, chunk, lane);
  copy_chunk(pipeline.upcoming[number % 2], chunk, lane);
}

// Finds chunk `number`, and fills the stage of the one before.
template <typename Shape>
__device__ __forceinline__ void take_step(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                          uint32_t number, const Lane& lane) {
  enum Step { kTiles, kDecays, kBetas, kLooksAhead };
  if (lane.warp == kLooksAhead) {
    look_ahead(arguments, pipeline, number, lane);
    return;
  }
  if (number == 0) {
    return;
  }
  const Chunk& chunk = pipeline.upcoming[(number - 1) % 2];
  const Stage<Shape> stage = pipeline.stage(number - 1);
  const auto await_stage = [&] {
    if (stage.phase > 0) {
      stage.notes.consumed.wait(stage.phase - 1);
    }
  };
  if (lane.warp == kTiles) {
    await_stage();
    refill(arguments, stage, chunk, lane, [] {});
    return;
  }
  if (lane.warp == kDecays) {
    const DecaySums decay = read_decays(arguments.problem, chunk, lane);
    await_stage();
    publish_decays(decay, arguments.scale, stage.notes, lane);
  } else {
    const float2 beta = read_betas(arguments.problem, chunk, lane);
    await_stage();
    publish_betas(beta, stage.notes, lane);
    prefetch_state<Shape>(arguments.problem, chunk, lane);
  }
  stage.notes.loaded.arrive();
}

// In place of filling, after the last chunk.
template <typename Shape>
__device__ __forceinline__ void drain_stage(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                            uint32_t number, const Lane& lane) {
  pipeline.wait_consumed(number, Shape::kStages);
  ptx::fence_async_proxy();
  store_output(arguments, pipeline.stage(number), lane);
  if (ptx::elect_one()) {
    ptx::wait_box_stores();
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
