// Walks through one block's chunks. Items are dealt to the blocks to and fro, which balances
// them when they come longest first, and needs no communication.
#pragma once

#include <bit>

#include "core/sequence.hpp"
#include "cuda/sm90/arguments.cuh"
#include "cuda/tile/skipped_rows.cuh"

namespace deltarule::detail::sm90 {

// Up to 64 tokens of one item. An empty or skipped sequence is one chunk of no tokens.
struct alignas(8) Chunk {
  enum Flag : uint32_t {
    kNoMore = 1,
    kFirst = 2,
    kLast = 4,
    kFromBoundary = 8,  // start_slot is among the boundary states
    kTransition = 16,   // computes M: starts from the identity, and v is zero
    kSilent = 32,       // only advances the state
    kSaves = 64,        // a checkpoint or the item's end follows it
    kTokenLoop = 128,   // is outside the range of the chunked form, or empty
  };

  uint32_t flags;
  int32_t count;
  int32_t batch;
  int32_t row;
  int32_t head;
  int32_t key_head;  // these four spare every chunk the divisions
  int32_t decay_head;
  int32_t erase_head;
  int32_t write_head;
  int32_t column;      // the item's first value column
  int32_t start_slot;  // slots are -1 where there is none
  int32_t checkpoint_slot;
  int32_t end_slot;
  int32_t skipped_rows;  // of output to zero

  [[nodiscard]] __device__ __forceinline__ bool has(Flag flag) const { return (flags & flag) != 0; }

  // Of its first token, in the view's own head `view_head`.
  [[nodiscard]] __device__ __forceinline__ int64_t offset(const TokenView& view,
                                                          int view_head) const {
    return batch * view.batch_stride + row * view.token_stride + view_head * view.head_stride;
  }
  [[nodiscard]] __device__ __forceinline__ int4 box(int view_head, int channel = 0) const {
    return make_int4(channel, row, view_head, batch);
  }
};

// Lives in shared memory; one thread advances it.
template <int kStateGroups>
class Walker {
 public:
  Chunk chunk;

  __device__ __forceinline__ void reset() {
    chunk.flags = Chunk::kLast;
    round_ = 0;
  }

  __device__ __forceinline__ void advance(const Arguments& arguments, int chunks) {
    if (!chunk.has(Chunk::kLast) && !arguments.problem.checkpoints.present()) {
      const int32_t passed = min(chunks - 1, (end_ - position_ - 1) >> kChunkShift);
      chunks -= passed;
      position_ += passed * kChunk;
      chunk.row += passed * kChunk;
    }
#pragma unroll 1
    for (; chunks > 0 && !chunk.has(Chunk::kNoMore); --chunks) {
      if (chunk.has(Chunk::kLast)) {
        start_item(arguments);
      } else {
        chunk.flags &= ~Chunk::kFirst;
        chunk.row += chunk.count;
      }
      cut_chunk(arguments.problem);
    }
  }

 private:
  static constexpr int kChunkShift = std::countr_zero(unsigned{kChunk});
  static constexpr int kColumnParts = 2 / kStateGroups;

  __device__ __forceinline__ void start_item(const Arguments& arguments) {
    const Schedule& schedule = arguments.schedule;
    const Problem& problem = arguments.problem;
    const bool summarises = arguments.pass == Pass::kSummaries;
    const bool shared = arguments.lead_share > 0;
    const unsigned parts = summarises || shared ? 2 * kColumnParts : kColumnParts;
    const unsigned place = round_ % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    const unsigned item = round_++ * gridDim.x + place;
    const unsigned heads = problem.value_heads;
    const auto rank = static_cast<int32_t>(item / parts / heads);
    auto segments = static_cast<int32_t>(problem.sequences);
    if (schedule.counts != nullptr) {
      segments =
          summarises ? schedule.counts->summaries : schedule.counts->segments[kStateGroups - 1];
    }
    chunk.checkpoint_slot = -1;
    position_ = end_ = checkpoint_ = first_output_ = 0;
    if (rank >= segments) {
      chunk.flags = Chunk::kNoMore;
      return;
    }
    const bool second = item % parts >= kColumnParts;
    chunk.flags = Chunk::kFirst | (summarises && second ? Chunk::kTransition : 0U);
    chunk.head = static_cast<int32_t>(item / parts % heads);
    chunk.key_head = problem.k.head_of(chunk.head);
    chunk.decay_head = problem.g.head_of(chunk.head);
    chunk.erase_head = problem.beta.head_of(chunk.head);
    chunk.write_head = problem.w.head_of(chunk.head);
    chunk.column = static_cast<int32_t>(item % kColumnParts) * kGroupColumns;
    const Sm90Segment* table = summarises ? schedule.summaries : schedule.segments;
    enter(problem, table != nullptr ? table[rank] : Sm90Segment{rank, 0, INT32_MAX, -1},
          summarises);
    if (shared) {
      take_share(arguments, second);
    }
  }

  // The leading block gives the first outputs. The other runs through those tokens silently,
  // which is faster, and then gives the rest.
  __device__ __forceinline__ void take_share(const Arguments& arguments, bool follows) {
    const auto chunks = static_cast<float>(ceil_div(end_, kChunk));
    const int32_t handover = __float2int_rn(chunks * arguments.lead_share) * kChunk;
    if (arguments.starts_from_copy && chunk.start_slot >= 0) {
      chunk.flags |= Chunk::kFromBoundary;
      chunk.start_slot = sequence_;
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

  __device__ __forceinline__ void enter(const Problem& problem, const Sm90Segment& segment,
                                        bool summarises) {
    const Sequence sequence = resolve_sequence(problem, segment.sequence);
    const auto length = static_cast<int32_t>(sequence.length);
    sequence_ = segment.sequence;
    chunk.batch = static_cast<int32_t>(sequence.batch);
    chunk.row = static_cast<int32_t>(sequence.first_row) + segment.begin;
    chunk.skipped_rows = sequence.skipped ? length : 0;
    chunk.start_slot = chunk.end_slot = -1;
    if (sequence.skipped) {
      gpu::report_faults(problem, sequence.faults);
      return;
    }
    position_ = segment.begin;
    end_ = min(segment.end, length);
    if (summarises) {
      first_output_ = end_;
      chunk.end_slot = 2 * segment.boundary + (chunk.has(Chunk::kTransition) ? 1 : 0);
    } else {
      const bool split = segment.boundary >= 0;
      chunk.flags |= split ? Chunk::kFromBoundary : 0U;
      chunk.start_slot = split ? 2 * segment.boundary : static_cast<int32_t>(sequence.read_slot);
      chunk.end_slot = end_ == length ? static_cast<int32_t>(sequence.write_slot) : -1;
    }
  }

  __device__ __forceinline__ void cut_chunk(const Problem& problem) {
    int32_t stop = min(position_ + kChunk, end_);
    const bool silent = position_ < first_output_;
    if (__builtin_expect(problem.checkpoints.present(), 0) && !silent && stop > position_) {
      stop = stop_at_checkpoint(problem, stop);
    }
    chunk.count = stop - position_;
    chunk.flags = (chunk.flags & ~(Chunk::kSilent | Chunk::kSaves)) |
                  (silent ? Chunk::kSilent : 0U) | (stop == position_ ? Chunk::kTokenLoop : 0U) |
                  (stop == end_ ? Chunk::kLast : 0U) |
                  (stop == end_ || chunk.checkpoint_slot >= 0 ? Chunk::kSaves : 0U);
    position_ = stop;
  }

  // A checkpoint ends its chunk, so that the state exists at that token.
  __device__ __forceinline__ int32_t stop_at_checkpoint(const Problem& problem, int32_t stop) {
    chunk.checkpoint_slot = -1;
#pragma unroll 1
    for (; checkpoint_ < problem.checkpoint_slots.columns; ++checkpoint_) {
      const auto slot = static_cast<int32_t>(checkpoint_slot(problem, sequence_, checkpoint_));
      const auto at = static_cast<int32_t>(problem.checkpoint_positions.at(sequence_, checkpoint_));
      if (slot >= 0 && at > position_) {
        chunk.checkpoint_slot = at <= stop ? slot : -1;
        return min(at, stop);
      }
    }
    return stop;
  }

  uint32_t round_;
  int32_t sequence_;
  int32_t position_;  // where the next chunk starts, within the sequence
  int32_t first_output_;
  int32_t end_;
  int32_t checkpoint_;
};

}  // namespace deltarule::detail::sm90
