// The tile scheduler: goes through one block's items, a chunk at a time. Under Stream-K they are
// those of its worker's range, and otherwise one from each wave.
#pragma once

#include "core/sequence.hpp"
#include "cuda/prefill/fused_sm90/arguments.cuh"
#include "cuda/prefill/fused_sm90/scheduler/chunk.cuh"
#include "cuda/ptx/grid.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

__device__ __forceinline__ bool runs_stream_k(const Arguments& arguments) {
  return arguments.schedule.counts != nullptr && arguments.pass == Pass::kOutputs &&
         arguments.schedule.counts->stream_k != 0;
}

// Whether a launch that depends on the schedule is wanted. If not, it makes way at once for the
// next, and one block stays so that its end implies the end of the kernel before.
template <int kHalves>
__device__ __forceinline__ bool is_wanted(const Arguments& arguments) {
  if (arguments.condition == Condition::kNone) {
    return true;
  }
  // The next kernel may take the schedule to be complete, as the later of these launches do.
  if (arguments.condition == Condition::kUnlikelyShape) {
    ptx::wait_for_prior_grid();
  }
  ptx::allow_next_grid();
  if (arguments.condition == Condition::kDoubts) {
    ptx::wait_for_prior_grid();
  }
  const Counts& counts = *arguments.schedule.counts;
  const bool wanted =
      arguments.condition == Condition::kDoubts ? counts.doubts != 0 : counts.halves == kHalves;
  if (!wanted && blockIdx.x == 0) {
    ptx::wait_for_prior_grid();
  }
  return wanted;
}

// Lives in shared memory; one thread advances it.
template <int kHalves>
class TileScheduler {
 public:
  Chunk chunk;
  uint32_t ticket;  // the block's number under Stream-K

  __device__ __forceinline__ void reset() {
    chunk.flags = Chunk::kLast;
    round_ = 0;
    position_ = stop_ = 0;
  }

  __device__ __forceinline__ void advance(const Arguments& arguments, int chunks) {
    // Far from a stop, little changes.
    if (const int32_t tokens = chunks * kChunk; stop_ - position_ > tokens) {
      position_ += tokens;
      chunk.row += tokens;
      chunk.flags = (chunk.flags & ~(Chunk::kFirst | Chunk::kSilent)) |
                    (position_ - kChunk < first_output_ ? Chunk::kSilent : 0U);
      return;
    }
#pragma unroll 1
    for (; chunks > 0 && !chunk.has(Chunk::kNoMore); --chunks) {
      if (chunk.has(Chunk::kLast)) {
        start_item(arguments);
      } else {
        chunk.flags &= ~Chunk::kFirst;
        chunk.row += chunk.count;
      }
      cut_chunk(arguments);
    }
  }

 private:
  static constexpr uint32_t kNoItem = INT32_MAX;

  // An item's chunks [first, last). A `last` of 0 is its end.
  struct Part {
    uint32_t item;
    int32_t first = 0;
    int32_t last = 0;
  };

  // A worker runs its range backwards, so that it stores a partial state early and loads one late.
  __device__ __forceinline__ Part next_part(const Arguments& arguments) {
    const uint32_t round = round_++;
    if (!runs_stream_k(arguments)) {
      return {round * gridDim.x + blockIdx.x};
    }
    const Divisor& size = arguments.numbering.worker_blocks[kHalves - 1];
    const RangeStart* ranges = arguments.schedule.ranges + size.quotient(ticket);
    const RangeStart from = ranges[0];
    const RangeStart to = ranges[1];
    const int32_t tile = to.tile - (to.chunk == 0 ? 1 : 0) - static_cast<int32_t>(round);
    return {tile < from.tile ? kNoItem : tile * size.value() + size.remainder(ticket),
            tile == from.tile ? from.chunk : 0, tile == to.tile ? to.chunk : 0};
  }

  __device__ __forceinline__ void start_item(const Arguments& arguments) {
    const bool shared = arguments.lead_share > 0;
    const Numbering& numbering = arguments.numbering;
    const Divisor& column_parts = numbering.column_parts[kHalves - 1];
    const Part part = next_part(arguments);
    const unsigned doubling = shared ? 1 : 0;
    const unsigned task = column_parts.quotient(part.item);
    const unsigned rank = numbering.heads.quotient(task >> doubling);
    position_ = stop_ = end_ = checkpoint_ = first_output_ = 0;
    chunk.window = -1;
    if (rank >= segment_count(arguments)) {
      chunk.flags = Chunk::kNoMore;
      return;
    }
    chunk.flags = Chunk::kFirst;
    chunk.head = static_cast<int32_t>(numbering.heads.remainder(task >> doubling));
    chunk.key_head = numbering.key_head(chunk.head);
    chunk.decay_head = numbering.decay_head(chunk.head);
    chunk.erase_head = numbering.erase_head(chunk.head);
    chunk.write_head = numbering.write_head(chunk.head);
    chunk.column =
        static_cast<int32_t>(column_parts.remainder(part.item)) * kHalves * kGroupColumns;
    enter(arguments, segment_at(arguments, rank));
    if (shared) {
      take_share(arguments, (task & 1U) != 0);
    }
    narrow_to(part);
    trace_split(arguments, DELTARULE_SPLIT_VALUES, kHalves == 1);
    trace_split(arguments, DELTARULE_SPLIT_STREAM_K, chunk.has(Chunk::kLoadsPartial));
    trace_split(arguments, DELTARULE_SPLIT_OUTPUTS, shared && first_output_ > 0);
    trace_split(arguments, DELTARULE_SPLIT_SEGMENTS, arguments.pass == Pass::kSummaries);
    trace_split(arguments, DELTARULE_SPLIT_WINDOWS, chunk.window >= 0);
    trace_split(arguments, DELTARULE_SPLIT_RERUN, arguments.pass == Pass::kReruns && end_ > 0);
    stop_ = position_;
  }

  // A split sequence's last segment may end before the cut, which leaves the later worker no
  // tokens.
  __device__ __forceinline__ void narrow_to(const Part& part) {
    if (part.last > 0) {
      end_ = min(end_, position_ + part.last * kChunk);
      chunk.flags |= Chunk::kStoresPartial;
      chunk.end_slot = -1;
    }
    if (part.first > 0) {
      const int32_t passed = min(end_ - position_, part.first * kChunk);
      position_ += passed;
      chunk.row += passed;
      chunk.flags |= Chunk::kLoadsPartial;
      chunk.start_slot = -1;
    }
  }

  // The leading block gives the first outputs. The other runs through those tokens silently,
  // which is faster, and then gives the rest.
  __device__ __forceinline__ void take_share(const Arguments& arguments, bool follows) {
    const auto chunks = static_cast<float>(ceil_div(end_, kChunk));
    const int32_t handover = __float2int_rn(chunks * arguments.lead_share) * kChunk;
    if (arguments.starts_from_copy && chunk.start_slot >= 0) {
      chunk.flags |= Chunk::kFromBoundary;
      chunk.start_slot = chunk.sequence;
    }
    if (handover >= end_) {
      if (follows) {
        chunk.flags = Chunk::kNoMore;
        end_ = 0;
      }
    } else if (follows) {
      first_output_ = handover;
    } else {
      end_ = handover;
      chunk.end_slot = -1;
    }
  }

  __device__ __forceinline__ static unsigned segment_count(const Arguments& arguments) {
    const Counts* counts = arguments.schedule.counts;
    if (counts == nullptr) {
      return static_cast<unsigned>(arguments.problem.sequences);
    }
    if (arguments.pass == Pass::kReruns) {
      return counts->splits;
    }
    return arguments.pass == Pass::kSummaries ? counts->summaries : counts->segments;
  }

  __device__ __forceinline__ static Segment segment_at(const Arguments& arguments, unsigned rank) {
    const Schedule& schedule = arguments.schedule;
    if (arguments.pass == Pass::kReruns) {
      const Split split = schedule.splits[rank];
      return {split.sequence, 0, schedule.doubts[split.sequence] != 0 ? INT32_MAX : 0,
              split.first_boundary};
    }
    const Segment* table =
        arguments.pass == Pass::kSummaries ? schedule.summaries : schedule.segments;
    return table != nullptr ? table[rank] : Segment{static_cast<int32_t>(rank), 0, INT32_MAX, -1};
  }

  __device__ __forceinline__ void enter(const Arguments& arguments, const Segment& segment) {
    const Problem& problem = arguments.problem;
    const bool split = segment.boundary >= 0;
    const int32_t window = segment.boundary * problem.value_heads + chunk.head;
    const Window* windows = arguments.schedule.windows;
    const Sequence sequence = resolve_sequence(problem, segment.sequence);
    const auto length = static_cast<int32_t>(sequence.length);
    const bool has_summary = split && segment.end > 0 && segment.end < length;
    const int32_t window_start = has_summary && windows != nullptr ? windows[window].start : 0;
    chunk.window = window_start > 0 ? window : -1;
    chunk.sequence = segment.sequence;
    chunk.first_row = chunk.row = static_cast<int32_t>(sequence.first_row);
    chunk.batch = static_cast<int32_t>(sequence.batch);
    chunk.start_slot = -1;
    chunk.end_slot = arguments.pass == Pass::kSummaries ? 2 * (segment.boundary + 1) : -1;
    if (sequence.skipped) {
      return;
    }
    position_ = segment.begin;
    end_ = min(segment.end, length);
    if (arguments.pass == Pass::kSummaries) {
      position_ = max(position_, window_start);
      first_output_ = end_;
    } else {
      chunk.flags |= split ? Chunk::kFromBoundary : 0U;
      chunk.start_slot = split ? 2 * segment.boundary : static_cast<int32_t>(sequence.read_slot);
      chunk.end_slot = end_ == length ? static_cast<int32_t>(sequence.write_slot) : -1;
    }
    chunk.row += position_;
  }

  __device__ __forceinline__ void cut_chunk(const Arguments& arguments) {
    if (__builtin_expect(position_ == stop_, 0)) {
      find_stop(arguments.problem);
      stop_at_window(arguments.schedule);
    }
    const int32_t stop = min(position_ + kChunk, stop_);
    chunk.count = stop - position_;
    chunk.checkpoint_slot = stop == stop_ ? stop_slot_ : -1;
    chunk.flags = (chunk.flags & ~(Chunk::kSilent | Chunk::kSaves)) |
                  (position_ < first_output_ ? Chunk::kSilent : 0U) |
                  (stop == position_ ? Chunk::kTokenLoop : 0U) |
                  (stop == end_ ? Chunk::kLast : 0U) | (stop == stop_ ? Chunk::kSaves : 0U);
    position_ = stop;
  }

  // A checkpoint ends its chunk, so that the state exists at that token.
  __device__ __forceinline__ void find_stop(const Problem& problem) {
    stop_ = end_;
    stop_slot_ = -1;
    const int32_t columns = position_ < end_ ? problem.checkpoint_slots.columns : 0;
#pragma unroll 1
    for (; checkpoint_ < columns; ++checkpoint_) {
      const auto slot = static_cast<int32_t>(checkpoint_slot(problem, chunk.sequence, checkpoint_));
      const auto at =
          static_cast<int32_t>(problem.checkpoint_positions.at(chunk.sequence, checkpoint_));
      if (slot >= 0 && at > max(position_, first_output_)) {
        stop_ = min(at, end_);
        stop_slot_ = at <= end_ ? slot : -1;
        return;
      }
    }
  }

  __device__ __forceinline__ void stop_at_window(const Schedule& schedule) {
    chunk.flags &= ~Chunk::kBeforeWindow;
    const int32_t start = chunk.window >= 0 ? schedule.windows[chunk.window].start : 0;
    if (start > position_ && start <= stop_) {
      chunk.flags |= Chunk::kBeforeWindow;
      stop_slot_ = start == stop_ ? stop_slot_ : -1;
      stop_ = start;
    }
  }

  uint32_t round_;
  int32_t position_;  // where the next chunk starts, within the sequence
  int32_t first_output_;
  int32_t stop_;  // the next checkpoint, or the end
  int32_t stop_slot_;
  int32_t end_;
  int32_t checkpoint_;
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
