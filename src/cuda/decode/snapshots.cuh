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

// The slot of the checkpoint that is due after `position` tokens, or -1. `entry` is the first not
// yet passed.
__device__ __forceinline__ int64_t due_checkpoint(const Problem& problem, int64_t sequence,
                                                  int64_t position, int& entry) {
  const int entries = problem.checkpoint_slots.columns;
  while (entry < entries && checkpoint_slot(problem, sequence, entry) < 0) {
    ++entry;
  }
  const bool due = entry < entries && problem.checkpoint_positions.at(sequence, entry) == position;
  return due ? checkpoint_slot(problem, sequence, entry++) : -1;
}

template <typename Tile>
__device__ __forceinline__ void store_due_checkpoint(Tile& tile, const Problem& problem,
                                                     int64_t sequence, int64_t position, int head,
                                                     int column, int& entry) {
  if (const int64_t slot = due_checkpoint(problem, sequence, position, entry); slot >= 0) {
    store_tile(tile, problem,
               {problem.checkpoints, problem.checkpoints.offset(slot, head), column});
  }
}

}  // namespace deltarule::detail::gpu
