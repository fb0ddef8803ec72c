// The Hopper prefill: one persistent block on each multiprocessor, a role for each warpgroup.
// docs/hopper.md says why it has this shape.
#pragma once

#include "cuda/ptx/cluster_barrier.cuh"
#include "cuda/sm90/channel_prepare.cuh"
#include "cuda/sm90/scalar_prepare.cuh"
#include "cuda/sm90/state_role.cuh"

namespace deltarule::detail::sm90 {

template <typename Shape>
__device__ __forceinline__ void open_pipeline(const TensorMaps& maps, Pipeline<Shape>& pipeline) {
  if (threadIdx.x < Shape::kStages) {
    Notes<Shape>& notes = pipeline.notes[threadIdx.x];
    notes.loaded.init(32);
    notes.values_loaded.init(1);
    notes.exchanged.init(Shape::kChannelDecay ? 1 : kGroupThreads);
    notes.prepared.init(32 * Shape::kPreparers);
    notes.consumed.init(Shape::kConsumers);
    notes.walker.reset();
  } else if (threadIdx.x == 32) {
    ptx::prefetch_map(maps.k);
    ptx::prefetch_map(maps.q);
    ptx::prefetch_map(maps.v);
    ptx::prefetch_map(maps.out);
  }
  // Nothing writes the blocks above the diagonals again.
  auto* solutions = reinterpret_cast<uint4*>(pipeline.solutions);
  for (unsigned unit = threadIdx.x; unit < sizeof(pipeline.solutions) / 16;
       unit += Shape::kThreads) {
    solutions[unit] = make_uint4(0, 0, 0, 0);
  }
  ptx::fence_async_proxy();
  if constexpr (Shape::kClusterBlocks > 1) {
    ptx::sync_cluster();
  } else {
    __syncthreads();
  }
}

template <typename Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    prefill_kernel(const __grid_constant__ Arguments arguments) {
  auto& pipeline = *reinterpret_cast<Pipeline<Shape>*>(ptx::dynamic_shared());
  open_pipeline(arguments.maps, pipeline);
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();

  const Lane lane = Lane::here();
  if (lane.group < Shape::kStateGroups) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kStateRegisters>();
    const int group = Shape::kStateGroups == 1 ? 0 : lane.group;  // a constant needs no register
    run_states(arguments, pipeline, {group, lane.warp, lane.index});
  } else if constexpr (Shape::kChannelDecay) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kPrepareRegisters>();
    prepare_channels(arguments, pipeline, lane);
  } else if constexpr (!Shape::kTakesTurns) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kPrepareRegisters>();
    prepare_and_feed(arguments, pipeline, lane);
  } else if (lane.group < Shape::kStateGroups + Shape::kPrepareGroups) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kPrepareRegisters>();
    prepare_in_turn(arguments.problem, pipeline, lane);
  } else {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kFeedRegisters>();
    feed_in_turn(arguments, pipeline, lane);
  }
}

template <typename Element, Variant kVariant, int kStateGroups>
Status launch_pass(const Arguments& arguments, int blocks, const gpu::Queue& queue) {
  using Kernel = Shape<Element, kVariant, kStateGroups>;
  static_assert(sizeof(Pipeline<Kernel>) <= size_t{227} * 1024);
  // Started beside the kernel that copies the states, this one measures up to a quarter slower.
  return gpu::launch(prefill_kernel<Kernel>,
                     {.blocks = dim3(blocks),
                      .threads = Kernel::kThreads,
                      .shared_bytes = sizeof(Pipeline<Kernel>),
                      .cluster_blocks = Kernel::kClusterBlocks,
                      .overlaps_prior = !arguments.starts_from_copy},
                     queue, arguments);
}

}  // namespace deltarule::detail::sm90
