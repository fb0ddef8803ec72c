// The Hopper prefill: one persistent block on each multiprocessor, a role for each warpgroup.
// docs/hopper.md says why it has this shape.
#pragma once

#include <algorithm>

#include "cuda/prefill/fused_sm90/prepare/channel.cuh"
#include "cuda/prefill/fused_sm90/prepare/scalar.cuh"
#include "cuda/prefill/fused_sm90/state/role.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

template <typename Shape>
__device__ __forceinline__ void open_pipeline(const TensorMaps& maps, Pipeline<Shape>& pipeline) {
  if (threadIdx.x < Shape::kStages) {
    Notes<Shape>& notes = pipeline.notes[threadIdx.x];
    notes.loaded.init(32);
    notes.values_loaded.init(1);
    notes.exchanged.init(Shape::kChannelDecay ? 1 : kGroupThreads);
    notes.prepared.init(32 * (Shape::kPreparers + (Shape::kLayerInProducer ? 1 : 0)));
    notes.consumed.init(Shape::kConsumers);
    notes.normalised.init(Shape::kLayerInProducer ? Shape::kPreparers : 1);
    notes.scheduler.reset();
  } else if (threadIdx.x == 32) {
    ptx::prefetch_map(maps.k);
    ptx::prefetch_map(maps.q);
    ptx::prefetch_map(maps.v);
    ptx::prefetch_map(Shape::kLayer ? maps.norm_gate : maps.out);
  }
  // Nothing writes the blocks above the diagonals again.
  auto* solutions = reinterpret_cast<uint4*>(pipeline.solutions);
  for (unsigned unit = threadIdx.x; unit < sizeof(pipeline.solutions) / 16; unit += kBlockThreads) {
    solutions[unit] = make_uint4(0, 0, 0, 0);
  }
  ptx::fence_async_proxy();
  sync_head<Shape>();
}

template <typename Shape>
__device__ __forceinline__ void run_block(const Arguments& arguments) {
  auto& pipeline = *reinterpret_cast<Pipeline<Shape>*>(ptx::dynamic_shared());
  open_pipeline(arguments.maps, pipeline);
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (runs_stream_k(arguments)) {
    take_ticket(*arguments.schedule.counts, pipeline);
  }

  const Lane lane = Lane::here();
  if (lane.group < Shape::kStateGroups) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kStateRegisters>();
    Lane own = Lane::here();  // `lane` would be spilled across the other roles' lower limit
    own.group = Shape::kStateGroups == 1 ? 0 : own.group;  // a constant needs no register
    run_states(arguments, pipeline, own);
  } else if constexpr (Shape::kChannelDecay) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kPrepareRegisters>();
    prepare_channels(arguments, pipeline, lane);
  } else if constexpr (!Shape::kTakesTurns) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kPrepareRegisters>();
    prepare_and_produce(arguments, pipeline, lane);
  } else if (lane.group < Shape::kStateGroups + Shape::kPrepareGroups) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kPrepareRegisters>();
    if constexpr (Shape::kLayer) {
      prepare_and_normalise(arguments, pipeline, lane);
    } else {
      prepare_in_turn(arguments.problem, pipeline, lane);
    }
  } else {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kProducerRegisters>();
    if constexpr (Shape::kLayer) {
      produce_with_layer(arguments, pipeline, lane);
    } else {
      produce_in_turn(arguments, pipeline, lane);
    }
  }
}

template <Variant kVariant, int kKeyPanels, bool kLayer>
inline constexpr bool kHasWholeHeads = !kLayer && kKeyPanels == 2 && kVariant == Variant::kScalar;

// Both shapes of block share a kernel, since a launch that finds nothing to do costs over 10 us.
template <typename Types, Variant kVariant, int kKeyPanels, bool kLayer>
__global__ void __launch_bounds__(kBlockThreads, 1)
    prefill_kernel(const __grid_constant__ Arguments arguments) {
  if constexpr (kHasWholeHeads<kVariant, kKeyPanels, kLayer>) {
    int groups = arguments.state_groups;
    if (groups == kSchedulersChoice) {
      ptx::wait_for_prior_grid();
      groups = arguments.schedule.counts->state_groups;
    }
    if (uniform(groups) == 2) {
      run_block<Shape<Types, kVariant, 2, kKeyPanels, kLayer>>(arguments);
      return;
    }
  }
  run_block<Shape<Types, kVariant, 1, kKeyPanels, kLayer>>(arguments);
}

template <typename Types, Variant kVariant, int kKeyPanels, bool kLayer>
Status launch_pass(const Arguments& arguments, int blocks, const Queue& queue) {
  constexpr int kMostGroups = kHasWholeHeads<kVariant, kKeyPanels, kLayer> ? 2 : 1;
  constexpr size_t kSharedBytes =
      std::max(sizeof(Pipeline<Shape<Types, kVariant, 1, kKeyPanels, kLayer>>),
               sizeof(Pipeline<Shape<Types, kVariant, kMostGroups, kKeyPanels, kLayer>>));
  static_assert(kSharedBytes <= size_t{227} * 1024);
  const unsigned cluster_blocks = arguments.state_groups == 2 ? 0 : 2;
  // Started beside the kernel that copies the states, this one measures up to a quarter slower.
  const bool overlaps = arguments.schedule.counts != nullptr || !arguments.starts_from_copy;
  return gpu::launch(prefill_kernel<Types, kVariant, kKeyPanels, kLayer>,
                     {.blocks = dim3(blocks),
                      .threads = kBlockThreads,
                      .shared_bytes = kSharedBytes,
                      .cluster_blocks = cluster_blocks,
                      .overlaps_prior = overlaps},
                     queue, arguments);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
