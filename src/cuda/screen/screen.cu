#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/screen/batch.cuh"
#include "cuda/screen/screen.hpp"

namespace deltarule::detail::gpu {
namespace {

__global__ void __launch_bounds__(kScreeningThreads, 1)
    screen_kernel(const __grid_constant__ Problem problem, SequenceEntry* table, bool admits_next) {
  ptx::wait_for_prior_grid();
  Glance glance;
  if (suits_a_glance(problem)) {
    if (admits_next) {
      ptx::allow_next_grid();
    }
    glance = glance_at_batch(problem);
  }
  screen_batch(problem, glance, table);
}

__global__ void __launch_bounds__(kScreeningThreads)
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

}  // namespace

Status launch_screen(const Problem& problem, Overlap overlap, const Queue& queue) {
  const Grid grid{.blocks = screening_blocks(problem, queue.chip, fills_in_units(problem)),
                  .threads = kScreeningThreads,
                  .overlaps_prior = overlap != Overlap::kNone};
  return launch(screen_kernel, grid, queue, problem, static_cast<SequenceEntry*>(queue.workspace),
                overlap == Overlap::kBoth);
}

Status launch_gradient_fill(const Problem& problem, const Gradients& gradients,
                            const Queue& queue) {
  const Grid grid{.blocks = screening_blocks(problem, queue.chip, false),
                  .threads = kScreeningThreads};
  return launch(fill_gradients_kernel, grid, queue, problem, gradients);
}

}  // namespace deltarule::detail::gpu
