// Chains the summaries of the sequences that are cut.
#include "core/sequence.hpp"
#include "cuda/prefill/common/chain.cuh"
#include "cuda/prefill/two_pass/workspace.hpp"
#include "cuda/ptx/grid.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {
namespace {

static_assert(kStripColumns == chain::kColumns && kMostCutKeys == chain::kMostKeys);

// The layers of the grid take the cut sequences in turn.
__global__ void __launch_bounds__(32 * chain::kMostWarps)
    chain_pieces(const __grid_constant__ Problem problem, const __grid_constant__ Pieces pieces,
                 const __grid_constant__ chain::Links links, int32_t* trace) {
  ptx::wait_for_prior_grid();
  for (int first = 0, turn = 0; first < pieces.model.capacity; ++turn) {
    const Piece piece = pieces.at(first);
    if (piece.later == 0) {
      return;
    }
    const Sequence sequence = resolve_sequence(problem, piece.sequence);
    if (turn % gridDim.z == blockIdx.z && !sequence.skipped) {
      chain::run(problem, links, first, first + piece.later, problem.initial_state,
                 sequence.read_slot);
      if (trace != nullptr && thread_index() == 0) {
        atomicOr(trace, DELTARULE_SPLIT_SEGMENTS);
      }
    }
    first += piece.later + 1;
  }
}

}  // namespace

Status launch_chain(const Problem& problem, const Pieces& pieces, const Queue& queue) {
  const Grid grid = chain::grid_for(problem, pieces.model.capacity, pieces.model.multiprocessors);
  const chain::Links links{pieces.summaries, transition_column(problem), pieces.starts};
  return gpu::launch(chain_pieces, grid, queue, problem, pieces, links, queue.trace.splits);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
