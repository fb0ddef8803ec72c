// Cuts a sequence at its checkpoints. Each segment is then whole chunks and one shorter one.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"
#include "plan/prefill_two_pass.hpp"

namespace deltarule::detail::gpu::prefill::two_pass {

struct Segment {
  int32_t begin = 0;
  int32_t end = 0;
  int32_t next_checkpoint = 0;
  int64_t checkpoint_slot = -1;  // that receives the state at `end`, or -1

  // Where its first chunk from `token` on starts, or its end if there is none.
  [[nodiscard]] __device__ int32_t chunk_from(int32_t token) const {
    return min(end, begin + ceil_div(max(token - begin, 0), kChunk) * kChunk);
  }
};

// Moves to the next segment of a sequence that is not skipped; false after its last.
__device__ inline bool advance(const Problem& problem, int64_t sequence, int32_t length,
                               Segment& segment) {
  segment.begin = segment.end;
  segment.end = length;
  segment.checkpoint_slot = -1;
  // A prompt that comes in pieces must meet the same cuts, so return to the chunks' grid at once.
  if (problem.invariant && segment.begin % kChunk != 0) {
    segment.end = min(length, ceil_div(segment.begin, kChunk) * kChunk);
  }
  for (; segment.next_checkpoint < problem.checkpoint_slots.columns; ++segment.next_checkpoint) {
    const int64_t slot = checkpoint_slot(problem, sequence, segment.next_checkpoint);
    if (slot < 0) {
      continue;
    }
    const int64_t position = problem.checkpoint_positions.at(sequence, segment.next_checkpoint);
    if (position <= segment.end) {
      segment.end = static_cast<int32_t>(position);
      segment.checkpoint_slot = slot;
      ++segment.next_checkpoint;
    }
    break;
  }
  return segment.begin < length;
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
