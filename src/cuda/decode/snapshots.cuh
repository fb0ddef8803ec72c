// The states that a sequence stores on its way.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"
#include "cuda/decode/state_tile.cuh"

namespace deltarule::detail::gpu {

template <typename Tile>
__device__ __forceinline__ void store_token_state(Tile& tile, const Problem& problem,
                                                  int64_t sequence, int64_t token, int head,
                                                  int column) {
  if (!problem.token_states.present()) {
    return;
  }
  const int64_t slot = token_slot(problem, sequence, token);
  if (slot >= 0) {
    // At most one of these is read again, and they would push the next states out of L2.
    store_tile<true>(
        tile, problem,
        {problem.token_states,
         problem.token_states.offset(slot, head) + token * problem.token_state_stride, column});
  }
}

// Stores a checkpoint if one is due after `position` tokens. `entry` is the first not yet passed.
template <typename Tile>
__device__ __forceinline__ void store_due_checkpoint(Tile& tile, const Problem& problem,
                                                     int64_t sequence, int64_t position, int head,
                                                     int column, int& entry) {
  const int entries = problem.checkpoint_slots.columns;
  while (entry < entries && checkpoint_slot(problem, sequence, entry) < 0) {
    ++entry;
  }
  if (entry < entries && problem.checkpoint_positions.at(sequence, entry) == position) {
    const int64_t slot = checkpoint_slot(problem, sequence, entry++);
    store_tile(tile, problem,
               {problem.checkpoints, problem.checkpoints.offset(slot, head), column});
  }
}

}  // namespace deltarule::detail::gpu
