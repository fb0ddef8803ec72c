// A decode step is too short for a screening kernel, so each block screens its own sequence.
#pragma once

#include "cuda/screen/clashes.cuh"
#include "cuda/screen/quick.cuh"
#include "plan/decode.hpp"

namespace deltarule::detail::gpu {

__device__ __forceinline__ Sharers whole_block() {
  return {static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x)};
}

// The whole block calls these, and may meet at a barrier.

__device__ __forceinline__ bool may_have_clashes(const Problem& problem) {
  return (problem.cu_seqlens.present() && problem.sequences > 1) || compares_slots(problem);
}

// This thread's share of the filter.
__device__ __forceinline__ bool suspects_clash(const Problem& problem, int64_t index) {
  const bool compares_rows = problem.cu_seqlens.present() && problem.sequences > 1;
  return may_clash(problem, static_cast<int>(index), compares_rows, whole_block());
}

__device__ __forceinline__ uint32_t clashes_of_block(const Problem& problem, int64_t index) {
  if (__builtin_expect(
          !may_have_clashes(problem) || __syncthreads_or(suspects_clash(problem, index)) == 0, 1)) {
    return 0;
  }
  const uint32_t found =
      find_clashes(problem, static_cast<int>(index), problem.cu_seqlens.present(), whole_block());
  const bool overlaps = __syncthreads_or(static_cast<int>(found & kOverlappingRows)) != 0;
  const bool conflicts = __syncthreads_or(static_cast<int>(found & kSlotConflict)) != 0;
  return (overlaps ? kOverlappingRows : 0U) | (conflicts ? kSlotConflict : 0U);
}

// Leaves out the faults of a log. kPlain: the call has no checkpoints, token states or tree.
template <bool kPlain = false>
__device__ __forceinline__ Sequence screen_in_block(const Problem& problem, int64_t index) {
  if (problem.screened != nullptr) {
    return resolve_sequence(problem, index);
  }
  const uint32_t clashes = clashes_of_block(problem, index);
  Sequence sequence = kPlain ? read_plain_sequence(problem, index) : read_sequence(problem, index);
  add_faults(sequence, clashes);
  return sequence;
}

// The same, but the common cases keep clear of that code, which would crowd the instruction cache.
template <bool kPlain = false>
__device__ __forceinline__ Sequence find_sequence(const Problem& problem, Indices indices,
                                                  int64_t index) {
  if (indices == Indices::kSettled) {
    return resolve_sequence(problem, index);
  }
  if (indices == Indices::kPlain && !problem.cu_seqlens.present()) {
    QuickScreen quick(problem, true);
    const int slot = *low_word(problem.read_slots, index);
    const bool exists = !is_padding(problem, slot) && slot < problem.initial_state.slots;
    if (__builtin_expect(quick.clears(static_cast<int>(index), exists ? slot : -1), 1) &&
        problem.tokens > 0) {
      return {.batch = index, .length = problem.tokens, .read_slot = slot, .write_slot = slot};
    }
  }
  return screen_in_block<kPlain>(problem, index);
}

}  // namespace deltarule::detail::gpu
