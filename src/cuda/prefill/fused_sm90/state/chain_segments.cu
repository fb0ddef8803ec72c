// Chains a split sequence's summaries, and leaves each state in place of the N before it. Where a
// summary has a window, its N is that state already, and the chain starts again from there.
#include "core/sequence.hpp"
#include "cuda/prefill/common/chain.cuh"
#include "cuda/prefill/fused_sm90/arguments.cuh"
#include "cuda/ptx/grid.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {
namespace {

static_assert(kHeadDim <= chain::kMostKeys);

__device__ __forceinline__ void chain_split(const Problem& problem, const Schedule& schedule,
                                            const chain::Links& links, const Split& split) {
  __shared__ bool ends_run[kMostPieces];
  const int base = split.first_boundary;
  const int64_t read_slot = resolve_sequence(problem, split.sequence).read_slot;
#pragma unroll 1
  for (int piece = thread_index(); piece < split.pieces; piece += static_cast<int>(blockDim.x)) {
    ends_run[piece] =
        piece + 1 == split.pieces ||
        (schedule.windows != nullptr &&
         schedule.windows[(base + piece) * problem.value_heads + blockIdx.y].start > 0);
  }
  __syncthreads();
#pragma unroll 1
  for (int first = 0, last = 0; last < split.pieces; ++last) {
    if (ends_run[last]) {
      if (first < last) {
        ptx::wait_for_prior_grid();
      }
      if (first == 0 || first < last) {
        chain::run(problem, links, base + first, base + last,
                   first == 0 ? problem.initial_state : links.starts,
                   first == 0 ? read_slot : base + first);
      }
      first = last + 1;
    }
  }
}

// The summaries let this start only once the schedule and the windows are complete. So a block with
// nothing to chain does not wait for them, but for one, through which this kernel's end implies
// theirs.
__global__ void __launch_bounds__(32 * chain::kMostWarps)
    chain_segments(const __grid_constant__ Problem problem, const Schedule schedule,
                   const __grid_constant__ chain::Links links) {
  ptx::allow_next_grid();
#pragma unroll 1
  for (auto split = static_cast<int>(blockIdx.z); split < schedule.counts->splits;
       split += static_cast<int>(gridDim.z)) {
    chain_split(problem, schedule, links, Split{schedule.splits[split]});
    __syncthreads();
  }
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) {
    ptx::wait_for_prior_grid();
  }
}

}  // namespace

Status launch_chain_segments(const Arguments& arguments, const CostModel& model,
                             const Queue& queue) {
  const Problem& problem = arguments.problem;
  const StateView& boundaries = arguments.schedule.boundaries;
  chain::Links links{boundaries, boundaries.slot_stride, boundaries};
  links.added.slot_stride = links.starts.slot_stride = 2 * boundaries.slot_stride;
  links.added.data = static_cast<float*>(boundaries.data) + links.added.slot_stride;
  const Grid grid = chain::grid_for(problem, model.boundary_capacity, 2 * model.blocks);
  return gpu::launch(chain_segments, grid, queue, problem, arguments.schedule, links);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
