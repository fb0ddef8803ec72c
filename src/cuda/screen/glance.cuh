// Clears the commonest batch of prompts in a few instructions, with a thread for each sequence:
// their rows follow one another, and each has a slot of its own.
#pragma once

#include <cstdint>

#include "core/indices.hpp"
#include "plan/forward.hpp"

namespace deltarule::detail::gpu {

struct Glance {
  // This thread's sequence, by its own indices. The full screen may still skip it, but changes it
  // in no other way.
  SequenceEntry entry = {0, -1, -1, -1};
  int32_t claimed_rows = 0;  // those after them are padding
  bool clears = false;       // the entries are final. False proves nothing
};

__device__ __forceinline__ bool suits_a_glance(const Problem& problem) {
  return problem.sequences > 0 && problem.sequences <= kScreeningThreads &&
         !problem.checkpoints.present() && !problem.token_states.present() &&
         !problem.serving.has_drafts() &&
         !(problem.pools.may_conflict && problem.pools.columns > 1);
}

// By the whole block.
__device__ __forceinline__ Glance glance_at_batch(const Problem& problem) {
  constexpr uint32_t kOwners = 4096;
  __shared__ uint32_t owners[kOwners];  // the last sequence that took each slot, modulo their count
  const auto index = static_cast<int>(threadIdx.x);
  const bool packed = problem.cu_seqlens.present();
  const int64_t claimed =
      packed ? problem.cu_seqlens.at(problem.sequences) : problem.batch * problem.tokens;
  bool doubts = !suits_a_glance(problem) || claimed > problem.batch * problem.tokens;
  Glance glance{.claimed_rows = static_cast<int32_t>(claimed)};
  uint32_t* owner = nullptr;
  if (index < problem.sequences) {
    const int64_t begin = packed ? problem.cu_seqlens.at(index) : 0;
    const int64_t end = packed ? problem.cu_seqlens.at(index + 1) : problem.tokens;
    const Sequence sequence = read_plain_sequence(problem, index);
    doubts |=
        sequence.faults != 0 || (sequence.skipped && begin != end) || (index == 0 && begin != 0);
    glance.entry = entry_of(sequence);
    glance.entry.first_row = static_cast<int32_t>(begin);
    if (problem.pools.may_conflict && !sequence.skipped) {
      owner = &owners[static_cast<uint32_t>(sequence.write_slot) % kOwners];
      atomicExch(owner, threadIdx.x);
    }
  }
  __syncthreads();
  doubts |= owner != nullptr && *owner != threadIdx.x;
  glance.clears = __syncthreads_or(static_cast<int>(doubts)) == 0;
  return glance;
}

}  // namespace deltarule::detail::gpu
