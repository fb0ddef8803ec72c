// One warp's walk along the rows that a batch's entries claim.
#pragma once

#include "core/drafts.hpp"
#include "core/indices.hpp"
#include "cuda/screen/fill.cuh"

namespace deltarule::detail::gpu {

// Calls on_gap(begin, end, a fault precedes it) for the rows that no sound sequence takes, and
// on_entries(first, overlapping) for each 32 entries, with a bit for each whose rows start before
// an earlier one's end.
template <typename OnGap, typename OnEntries>
__device__ __forceinline__ void walk_claims(const Problem& problem, OnGap on_gap,
                                            OnEntries on_entries) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  int reach = 0;
  bool after_fault = false;
#pragma unroll 1
  for (int first = 0; first < problem.sequences; first += 32) {
    const Claim claim =
        first + lane < problem.sequences ? claim_of(problem, first + lane) : Claim{};
    int through = max(reach, claim.end);
#pragma unroll
    for (unsigned distance = 1; distance < 32; distance *= 2) {
      through = max(through, __shfl_up_sync(kFullWarp, through, distance));
    }
    const int earlier = __shfl_up_sync(kFullWarp, through, 1);
    const int before = lane == 0 ? reach : earlier;
    const bool overlaps = claim.end > 0 && claim.begin < before;
    const uint32_t faulty = __ballot_sync(kFullWarp, overlaps || claim.faulty);
    const int gap_end = overlaps ? claim.end : claim.begin;
#pragma unroll 1
    for (uint32_t gaps = __ballot_sync(kFullWarp, gap_end > before); gaps != 0; gaps &= gaps - 1) {
      const int owner = __ffs(static_cast<int>(gaps)) - 1;
      on_gap(__shfl_sync(kFullWarp, before, owner), __shfl_sync(kFullWarp, gap_end, owner),
             after_fault || (faulty & low_bits(owner + 1)) != 0);
    }
    on_entries(first, __ballot_sync(kFullWarp, overlaps));
    reach = __shfl_sync(kFullWarp, through, 31);
    after_fault = after_fault || faulty != 0;
  }
  on_gap(reach, static_cast<int>(problem.batch * problem.tokens), after_fault);
}

__device__ __noinline__ inline void fill_output_rows(const Problem& problem, int begin, int end,
                                                     bool after_fault, Share share) {
  for_rows(problem, problem.out, problem.value_dim, begin, end, share,
           WarpFill{filler(problem, after_fault)});
}

}  // namespace deltarule::detail::gpu
