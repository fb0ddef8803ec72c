// Finds the faults between one sequence and the others: overlapping rows, and slot conflicts. A
// quick filter on the indices' low words clears nearly every sequence, and an exact test the rest.
// Whole warps share the others: this thread takes number `first`, then every `step`th.
#pragma once

#include "core/slot_uses.hpp"
#include "cuda/tile/lanes.cuh"

namespace deltarule::detail::gpu {

struct Sharers {
  int first;
  int step;
};

// Of an i32 or i64 index.
__device__ __forceinline__ const int* low_word(const IndexView& view, int64_t row, int column = 0) {
  const int64_t index = row * view.row_stride + column * view.column_stride;
  return static_cast<const int*>(view.data) + (view.dtype == DELTARULE_I64 ? 2 : 1) * index;
}

__device__ __forceinline__ bool compares_slots(const Problem& problem) {
  return problem.pools.may_conflict && problem.sequences <= kMostComparedSequences;
}

inline constexpr uint32_t kNoSlot = UINT32_MAX;

// The slot, its pool, and in the lowest bit whether it may be written.
__device__ __forceinline__ uint32_t slot_key(const Problem& problem, int sequence, int column) {
  const auto [role, within] = slot_column(problem, column);
  const IndexView& view = slots_of(problem, role);
  const int slot = view.present() ? *low_word(view, sequence, within) : sequence;
  return view.present() && is_padding(problem, slot)
             ? kNoSlot
             : (static_cast<uint32_t>(slot) << 2U | problem.pools.id(role)) << 1U |
                   (role == kInitial ? 0U : 1U);
}

// For sequences that name several slots each. A warp holds 32 of its own at a time.
__device__ __forceinline__ bool may_share_a_slot(const Problem& problem, int index,
                                                 Sharers sharers) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int columns = problem.pools.columns;
  const int entries = static_cast<int>(problem.sequences) * columns;
  bool suspect = false;
#pragma unroll 1
  for (int base = 0; base < columns; base += 32) {
    const uint32_t own = base + lane < columns ? slot_key(problem, index, base + lane) : kNoSlot;
#pragma unroll 1
    for (int entry = sharers.first; entry - lane < entries; entry += sharers.step) {
      const int other = entry / columns;
      const uint32_t theirs = entry < entries && other != index
                                  ? slot_key(problem, other, entry - other * columns)
                                  : kNoSlot;
#pragma unroll 1
      for (uint32_t held = __ballot_sync(kFullWarp, own != kNoSlot); held != 0; held &= held - 1) {
        const uint32_t key = __shfl_sync(kFullWarp, own, __ffs(static_cast<int>(held)) - 1);
        suspect = suspect || ((key ^ theirs) <= 1 && ((key | theirs) & 1U) != 0);
      }
    }
  }
  return suspect;
}

// The filter. Its loads also bring the sequence's own indices into L1.
__device__ __forceinline__ bool may_clash(const Problem& problem, int index, bool compares_rows,
                                          Sharers sharers) {
  const bool one_slot_each = problem.pools.columns == 1 && problem.pools.first_token_column == 1;
  const bool by_slot = compares_slots(problem) && one_slot_each;
  bool suspect = __builtin_expect(compares_slots(problem) && !one_slot_each, 0) &&
                 may_share_a_slot(problem, index, sharers);
  if (compares_rows || by_slot) {
    const IndexView& slots = slots_of(problem, kFinal);
    const int own_row = compares_rows ? *low_word(problem.cu_seqlens, index) : 0;
    const int own_slot = by_slot ? *low_word(slots, index) : 0;
#pragma unroll 1
    for (int other = sharers.first; other < problem.sequences; other += sharers.step) {
      const int row = compares_rows ? *low_word(problem.cu_seqlens, other) : 0;
      const int slot = by_slot ? *low_word(slots, other) : 1;
      suspect = suspect || (other < index && row > own_row) || (other != index && slot == own_slot);
    }
  }
  return suspect;
}

// The exact test: the Fault bits that this thread's share shows.
__device__ __noinline__ inline uint32_t find_clashes(const Problem& problem, int index,
                                                     bool compares_rows, Sharers sharers) {
  uint32_t faults = 0;
  const Claim claim = compares_rows ? claim_of(problem, index) : Claim{};
#pragma unroll 1
  for (int other = sharers.first; claim.end > 0 && other < index; other += sharers.step) {
    faults |= claim_of(problem, other).end > claim.begin ? kOverlappingRows : 0U;
  }
  const Sequence own = read_sequence(problem, index);
  const int others = compares_slots(problem) && !own.skipped ? problem.sequences : 0;
#pragma unroll 1
  for (int other = sharers.first; other < others; other += sharers.step) {
    const Sequence theirs = read_sequence(problem, other);
#pragma unroll 1
    for (int column = 0; other != index && column < problem.pools.columns; ++column) {
      const SlotUse use = slot_use(problem, own, index, column);
#pragma unroll 1
      for (int their_column = 0; use.slot >= 0 && their_column < problem.pools.columns;
           ++their_column) {
        faults |= conflict(problem, use, slot_use(problem, theirs, other, their_column))
                      ? kSlotConflict
                      : 0U;
      }
    }
  }
  return faults;
}

}  // namespace deltarule::detail::gpu
