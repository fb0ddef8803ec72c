// Stream-K's hand-off: passes the state of an item that two workers share, in fp32, so that the cut
// changes no bit.
//
// The earlier worker runs its part before anything else and never waits for a later one, and blocks
// start in the order of their numbers. So the later one's wait ends however few blocks are
// resident.
#pragma once

#include "cuda/prefill/fused_sm90/state/io.cuh"
#include "cuda/ptx/flag.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

__device__ __forceinline__ PartialState& partial_state_of(const Schedule& schedule, unsigned block,
                                                          const Lane& lane) {
  return schedule.partials[(block * 2 + lane.group) * 4 + lane.warp];
}

template <int kStateGroups>
__device__ __forceinline__ void store_partial_state(const State& state, const Arguments& arguments,
                                                    const Lane& lane) {
  PartialState& partial = partial_state_of(
      arguments.schedule, blockIdx.x + arguments.numbering.worker_blocks[kStateGroups - 1].value(),
      lane);
#pragma unroll
  for (int e = 0; e < 8 * kKeySteps; ++e) {
    partial.entries[e][lane.index] = state[e];
  }
  __syncwarp();
  if (lane.index == 0) {
    ptx::raise_flag(&partial.ready);
  }
}

__device__ __forceinline__ void load_partial_state(State& state, const Arguments& arguments,
                                                   const Lane& lane) {
  const PartialState& partial = partial_state_of(arguments.schedule, blockIdx.x, lane);
  while (!ptx::is_raised(&partial.ready)) {
  }
#pragma unroll
  for (int e = 0; e < 8 * kKeySteps; ++e) {
    state[e] = __ldcg(&partial.entries[e][lane.index]);
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
