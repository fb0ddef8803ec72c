// The Hopper prefill: one persistent block on each multiprocessor, a role for each warpgroup.
// docs/hopper.md says why it has this shape.
#pragma once

#include "cuda/prefill/fused_sm90/prepare/channel.cuh"
#include "cuda/prefill/fused_sm90/prepare/scalar.cuh"
#include "cuda/prefill/fused_sm90/state/role.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

template <typename Shape>
__device__ __forceinline__ void open_pipeline(const TensorMaps& maps, Pipeline<Shape>& pipeline) {
  if (threadIdx.x < Shape::kNotes) {
    Notes<Shape>& notes = pipeline.notes[threadIdx.x];
    notes.loaded.init(32 * Shape::kFillers);
    notes.values_loaded.init(1);
    notes.exchanged.init(Shape::kChannelDecay ? kBlocks : kGroupThreads);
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
  if constexpr (Shape::kSummarises) {
    if (uniform(arguments.schedule.counts->summaries) == 0) {
      return;
    }
  } else if (runs_stream_k(arguments)) {
    take_ticket(*arguments.schedule.counts, pipeline);
  }

  const Lane lane = Lane::here();
  if (lane.group < Shape::kStateGroups) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kRegisters.state>();
    Lane own = Lane::here();  // `lane` would be spilled across the other roles' lower limit
    own.group = Shape::kValueGroups == 1 ? 0 : own.group;  // a constant needs no register
    run_states(arguments, pipeline, own);
  } else if constexpr (Shape::kChannelDecay) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kRegisters.prepare>();
    prepare_channels(arguments, pipeline, lane);
  } else if constexpr (Shape::kValueGroups == 2) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kRegisters.prepare>();
    prepare_and_produce(arguments, pipeline, lane.held());
  } else if (lane.group < Shape::kStateGroups + Shape::kPrepareGroups) {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kRegisters.prepare>();
    if constexpr (Shape::kLayer && !Shape::kSummarises) {
      prepare_and_normalise(arguments, pipeline, lane.held());
    } else {
      prepare_in_turn(arguments, pipeline, lane.held());
    }
  } else {
    ptx::set_register_limit<Shape::kLaunchRegisters, Shape::kRegisters.producer>();
    if constexpr (Shape::kLayer) {
      produce_with_layer(arguments, pipeline, lane);
    } else {
      produce_in_turn(arguments, pipeline, lane);
    }
  }
}

// Each shape has a kernel of its own: in one that held them all, every block started 6 us later.
template <typename Shape>
__global__ void __launch_bounds__(kBlockThreads, 1)
    prefill_kernel(const __grid_constant__ Arguments arguments) {
  if (Shape::kSummarises || uniform(is_wanted<Shape::kHalves>(arguments) ? 1 : 0) != 0) {
    run_block<Shape>(arguments);
  }
}

template <typename Shape>
Status launch_shape(const Arguments& arguments, int blocks, const Queue& queue) {
  static_assert(sizeof(Pipeline<Shape>) <= kHopperSharedBytes);
  return gpu::launch(prefill_kernel<Shape>,
                     {.blocks = dim3(blocks),
                      .threads = kBlockThreads,
                      .shared_bytes = sizeof(Pipeline<Shape>),
                      .cluster_blocks = Shape::kClusterBlocks > 1 ? Shape::kClusterBlocks : 0,
                      .overlaps_prior = arguments.overlaps_prior},
                     queue, arguments);
}

template <typename Types, Variant kVariant, int kKeyPanels, bool kLayer>
Status launch_pass(const Arguments& arguments, int blocks, const Queue& queue) {
  if (arguments.pass == Pass::kSummaries) {
    using Summary = Shape<Types, kVariant, Holds::kSummary, kKeyPanels, kLayer>;
    return launch_shape<Summary>(arguments, blocks, queue);
  }
  if constexpr (kVariant == Variant::kScalar && !kLayer) {
    if (arguments.halves == 2 && is_narrow(arguments.problem)) {
      using Narrow = Shape<Types, kVariant, Holds::kNarrowHead, kKeyPanels, kLayer>;
      return launch_shape<Narrow>(arguments, blocks, queue);
    }
    if constexpr (kKeyPanels == 2) {
      if (arguments.halves == 2) {
        using Whole = Shape<Types, kVariant, Holds::kWholeHead, kKeyPanels, kLayer>;
        return launch_shape<Whole>(arguments, blocks, queue);
      }
    }
  }
  using HalfHead = Shape<Types, kVariant, Holds::kHalfHead, kKeyPanels, kLayer>;
  return launch_shape<HalfHead>(arguments, blocks, queue);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
