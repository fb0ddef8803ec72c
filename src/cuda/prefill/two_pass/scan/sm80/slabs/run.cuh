// A run of chunks for calls with too few strips to fill the chip. A chunk's time is then the
// latency of its chain of products, so up to four warps share each product.
#pragma once

#include "cuda/prefill/two_pass/scan/sm80/slabs/slab_warps.cuh"
#include "cuda/prefill/two_pass/scan/sm80/slabs/token_warps.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

// As run_whole_strips.
template <typename Element, int kStrips>
__device__ __forceinline__ int run_slabs(const Problem& problem, const Workspace& workspace,
                                         const Slice& slice, const ChunkRun& run) {
  const int other = uniform(warp_index()) - workspace.scan.key_groups;
  if (other < 0) {
    return carry_slab<Element, kStrips>(problem, workspace, slice, run);
  }
  return other < kStrips ? solve_strip<Element>(problem, workspace, slice, run, other)
                         : output_strip<Element>(problem, workspace, slice, run, other - kStrips);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
