// Every warp walks the whole batch, and takes its share of the sequences and of the unclaimed rows.
#include <algorithm>

#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/screen/claims.cuh"
#include "cuda/screen/clashes.cuh"
#include "cuda/screen/screen.hpp"
#include "cuda/tile/lanes.cuh"

namespace deltarule::detail::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kRunsWorthAWarp = 32;

__device__ __forceinline__ Share share_of_warp() {
  return {blockIdx.x * kWarps + threadIdx.x / 32, gridDim.x * kWarps};
}

// Calls visit(index) for this warp's share of the 32 entries from `first` on.
template <typename Visit>
__device__ __forceinline__ void for_own_entries(const Problem& problem, int first, Visit visit) {
  const int entry = first + static_cast<int>(threadIdx.x % 32);
  const Share share = share_of_warp();
  const bool own = entry < problem.sequences && entry % static_cast<int>(share.parts) == share.part;
#pragma unroll 1
  for (uint32_t rest = __ballot_sync(kFullWarp, own); rest != 0; rest &= rest - 1) {
    visit(first + __ffs(static_cast<int>(rest)) - 1);
  }
}

__device__ __forceinline__ void screen_sequence(const Problem& problem, int index, bool overlaps,
                                                int reach, SequenceEntry* table) {
  const Sharers lanes{static_cast<int>(threadIdx.x % 32), 32};
  uint32_t clashes = overlaps ? kOverlappingRows : 0U;
  if (__any_sync(kFullWarp, may_clash(problem, index, false, lanes))) {
    clashes |= __reduce_or_sync(kFullWarp, find_clashes(problem, index, false, lanes));
  }
  Sequence sequence = read_sequence(problem, index);
  add_faults(sequence, clashes);
  add_faults(sequence, log_faults(problem, sequence, index));
  if (lanes.first == 0) {
    // First rows never fall, so that a kernel can search them.
    if (problem.cu_seqlens.present() && sequence.length == 0) {
      sequence.first_row = reach;
    }
    table[index] = entry_of(sequence);
  }
  if (sequence.faults == 0) {
    return;
  }
  if (lanes.first == 0) {
    report_faults(problem, index, sequence.faults);
  }
#pragma unroll 1
  for (int head = 0; problem.out.present() && head < problem.value_heads; ++head) {
    for_skipped_head(problem, sequence, index, head, {}, WarpFill{filler(problem, true)});
  }
}

__global__ void __launch_bounds__(32 * kWarps)
    screen_kernel(const __grid_constant__ Problem problem, SequenceEntry* table) {
  // A prefill that starts beside this kernel is slower throughout, so none may.
  ptx::wait_for_prior_grid();
  walk_claims(
      problem,
      [&](int begin, int end, bool after_fault) {
        if (begin < end) {
          fill_output_rows(problem, begin, end, after_fault, share_of_warp());
        }
      },
      [&](int first, uint32_t overlapping, int reach) {
        for_own_entries(problem, first, [&](int index) {
          screen_sequence(problem, index, (overlapping >> (index - first) & 1U) != 0,
                          __shfl_sync(kFullWarp, reach, index - first), table);
        });
      });
}

__global__ void __launch_bounds__(32 * kWarps)
    fill_gradients_kernel(const __grid_constant__ Problem problem,
                          const __grid_constant__ Gradients gradients) {
  walk_claims(
      problem,
      [&](int begin, int end, bool after_fault) {
        for_row_gradients(problem, gradients, begin, end, share_of_warp(),
                          WarpFill{filler(problem, after_fault)});
      },
      [&](int first, uint32_t /*overlapping*/, int /*reach*/) {
        for_own_entries(problem, first, [&](int index) {
          if (resolve_sequence(problem, index).skipped) {
            for_faulty_gradients(problem, gradients, index, WarpFill{filler(problem, true)});
          }
        });
      });
}

// A warp for each sequence, and enough to fill the output quickly if all of it is padding.
Grid grid_for(const Problem& problem, const Chip& chip, bool overlaps_prior) {
  const int64_t warps = std::max(
      problem.sequences, problem.batch * problem.tokens * problem.value_heads / kRunsWorthAWarp);
  return {.blocks = static_cast<unsigned>(
              std::clamp<int64_t>(ceil_div<int64_t>(warps, kWarps), 1, chip.multiprocessors)),
          .threads = 32 * kWarps,
          .overlaps_prior = overlaps_prior};
}

}  // namespace

Status launch_screen(const Problem& problem, bool overlaps_prior, const Queue& queue) {
  return launch(screen_kernel, grid_for(problem, queue.chip, overlaps_prior), queue, problem,
                static_cast<SequenceEntry*>(queue.workspace));
}

Status launch_gradient_fill(const Problem& problem, const Gradients& gradients,
                            const Queue& queue) {
  return launch(fill_gradients_kernel, grid_for(problem, queue.chip, false), queue, problem,
                gradients);
}

}  // namespace deltarule::detail::gpu
