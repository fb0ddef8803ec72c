// Screens a batch with a whole grid. Unless a glance clears it, every warp walks the batch, and
// takes its share of the sequences and of the unclaimed rows.
#pragma once

#include <algorithm>

#include "cuda/screen/claims.cuh"
#include "cuda/screen/clashes.cuh"
#include "cuda/screen/glance.cuh"
#include "cuda/tile/lanes.cuh"
#include "plan/chip.hpp"

namespace deltarule::detail::gpu {

inline constexpr int kScreeningWarps = kScreeningThreads / 32;

__device__ __forceinline__ Share share_of_warp() {
  return {blockIdx.x * kScreeningWarps + threadIdx.x / 32, gridDim.x * kScreeningWarps};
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

// Whether the output is of 16-bit elements, in rows of whole 16-byte units.
DELTARULE_SHARED bool fills_in_units(const Problem& problem) {
  const TokenView& out = problem.out;
  const auto first = static_cast<int64_t>(reinterpret_cast<uintptr_t>(out.data) / 2);
  return out.present() && element_bytes(out.dtype) == 2 && problem.value_dim > 0 &&
         ((first | out.batch_stride | out.token_stride | out.head_stride | problem.value_dim) &
          7) == 0;
}

// The grid's share of rows that no sequence takes. Padding can be most of a captured batch.
__device__ __noinline__ inline void fill_gap(const Problem& problem, int begin, int end,
                                             bool after_fault) {
  const Share share = share_of_warp();
  if (after_fault || !fills_in_units(problem)) {
    fill_output_rows(problem, begin, end, after_fault, share);
    return;
  }
  const TokenView& out = problem.out;
  const auto tokens = static_cast<uint32_t>(problem.tokens);
  const auto head_units = static_cast<uint32_t>(problem.value_dim / 8);
#pragma unroll 1
  for (int64_t place = begin + share.part; place < end; place += share.parts) {
    const auto row = static_cast<uint32_t>(place);
    auto* units = static_cast<uint4*>(out.data) +
                  (row / tokens * out.batch_stride + row % tokens * out.token_stride) / 8;
#pragma unroll 4
    for (uint32_t unit = threadIdx.x % 32; unit < out.heads * head_units; unit += 32) {
      units[unit / head_units * (out.head_stride / 8) + unit % head_units] = make_uint4(0, 0, 0, 0);
    }
  }
}

// Inline, since reading the problem through a pointer costs several microseconds.
__device__ __forceinline__ void screen_in_full(const Problem& problem, SequenceEntry* table) {
  walk_claims(
      problem,
      [&](int begin, int end, bool after_fault) {
        if (begin < end) {
          fill_gap(problem, begin, end, after_fault);
        }
      },
      [&](int first, uint32_t overlapping, int reach) {
        for_own_entries(problem, first, [&](int index) {
          screen_sequence(problem, index, (overlapping >> (index - first) & 1U) != 0,
                          __shfl_sync(kFullWarp, reach, index - first), table);
        });
      });
}

// Writes the table, reports the faults, and writes the results of all that will be skipped.
__device__ __forceinline__ void screen_batch(const Problem& problem, const Glance& glance,
                                             SequenceEntry* table) {
  if (!glance.clears) {
    screen_in_full(problem, table);
    return;
  }
  if (blockIdx.x == 0 && threadIdx.x < problem.sequences) {
    table[threadIdx.x] = glance.entry;
  }
  if (const auto rows = static_cast<int32_t>(problem.batch * problem.tokens);
      glance.claimed_rows < rows) {
    fill_gap(problem, glance.claimed_rows, rows, false);
  }
}

// A warp for each sequence, and enough to fill the output quickly if all of it is padding. Few
// blocks can start beside the kernel before, and leave room for the one after.
inline unsigned screening_blocks(const Problem& problem, const Chip& chip, bool fills_units) {
  constexpr int64_t kRunsWorthAWarp = 32;
  constexpr int64_t kWarpsForUnits = 64;
  const int64_t filling = problem.batch * problem.tokens * problem.value_heads / kRunsWorthAWarp;
  const int64_t warps =
      std::max(problem.sequences, fills_units ? std::min(filling, kWarpsForUnits) : filling);
  return static_cast<unsigned>(
      std::clamp<int64_t>(ceil_div<int64_t>(warps, kScreeningWarps), 1, chip.multiprocessors));
}

}  // namespace deltarule::detail::gpu
