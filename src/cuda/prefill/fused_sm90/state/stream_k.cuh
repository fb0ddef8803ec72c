// Passes the state of an item that two teams share, in fp32, so that the cut changes no bit.
//
// The giver runs its part before anything else and never waits for a later team, and blocks start
// in the order of their numbers. So the taker's wait ends however few blocks are resident.
#pragma once

#include "cuda/prefill/fused_sm90/state/io.cuh"
#include "cuda/ptx/flag.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

__device__ __forceinline__ Baton& baton_of(const Schedule& schedule, unsigned block,
                                           const Lane& lane) {
  return schedule.batons[(block * 2 + lane.group) * 4 + lane.warp];
}

template <int kStateGroups>
__device__ __forceinline__ void give_state(const State& state, const Arguments& arguments,
                                           const Lane& lane) {
  Baton& baton =
      baton_of(arguments.schedule,
               blockIdx.x + arguments.numbering.team_blocks[kStateGroups - 1].value(), lane);
#pragma unroll
  for (int e = 0; e < 8 * kKeySteps; ++e) {
    baton.entries[e][lane.index] = state[e];
  }
  __syncwarp();
  if (lane.index == 0) {
    ptx::raise_flag(&baton.ready);
  }
}

__device__ __forceinline__ void take_state(State& state, const Arguments& arguments,
                                           const Lane& lane) {
  const Baton& baton = baton_of(arguments.schedule, blockIdx.x, lane);
  while (!ptx::is_raised(&baton.ready)) {
  }
#pragma unroll
  for (int e = 0; e < 8 * kKeySteps; ++e) {
    state[e] = __ldcg(&baton.entries[e][lane.index]);
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
