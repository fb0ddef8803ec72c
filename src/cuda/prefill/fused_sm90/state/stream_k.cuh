// Stream-K's hand-off: passes the state of an item that two workers share, in fp32, so that the cut
// changes no bit.
//
// Blocks are numbered by ticket, in the order that they start. The earlier worker runs its part
// before anything else and never waits for a later one, so the later one's wait ends however few
// blocks are resident.
#pragma once

#include "cuda/prefill/fused_sm90/state/io.cuh"
#include "cuda/ptx/flag.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// By every thread of the blocks that share a head, which get consecutive numbers.
template <typename Shape>
__device__ __forceinline__ void take_ticket(Counts& counts, Pipeline<Shape>& pipeline) {
  if (threadIdx.x == 0 && Shape::own_panel() == 0) {
    const uint32_t ticket = atomicAdd(&counts.tickets, Shape::kClusterBlocks);
#pragma unroll
    for (Notes<Shape>& notes : pipeline.notes) {
      notes.scheduler.ticket = ticket;
      if constexpr (Shape::kClusterBlocks > 1) {
        ptx::RemoteBlock(1).store(notes.scheduler.ticket, ticket + 1);
      }
    }
  }
  sync_head<Shape>();
}

__device__ __forceinline__ PartialState& partial_state_of(const Schedule& schedule, unsigned block,
                                                          const Lane& lane) {
  return schedule.partials[(block * 2 + lane.group) * 4 + lane.warp];
}

template <int kHalves>
__device__ __forceinline__ void store_partial_state(const State& state, const Arguments& arguments,
                                                    uint32_t ticket, const Lane& lane) {
  PartialState& partial = partial_state_of(
      arguments.schedule, ticket + arguments.numbering.worker_blocks[kHalves - 1].value(), lane);
#pragma unroll
  for (int e = 0; e < State::kEntries; ++e) {
    partial.entries[e][lane.index] = state[e];
  }
  __syncwarp();
  if (lane.index == 0) {
    ptx::raise_flag(&partial.ready);
  }
}

__device__ __forceinline__ void load_partial_state(State& state, const Arguments& arguments,
                                                   uint32_t ticket, const Lane& lane) {
  const PartialState& partial = partial_state_of(arguments.schedule, ticket, lane);
  while (!ptx::is_raised(&partial.ready)) {
  }
#pragma unroll
  for (int e = 0; e < State::kEntries; ++e) {
    state[e] = __ldcg(&partial.entries[e][lane.index]);
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
