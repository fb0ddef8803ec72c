// Which problems the fused prefill takes, and how it spreads them over the chip.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"
#include "plan/chip.hpp"
#include "plan/prefill_fused_cost.hpp"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// Tokens [begin, end) of a sequence.
struct Segment {
  int32_t sequence;
  int32_t begin;
  int32_t end;
  int32_t boundary;  // its place among the boundary states, or -1 if the sequence is whole
};

struct Split {
  int32_t sequence;
  int32_t first_boundary;
  int32_t pieces;
};

// The last tokens of a segment, if one head's gates forget all that comes before them. Its summary
// then starts there.
struct Window {
  static constexpr int kWarps = 8;  // of a head

  int32_t start;  // 0: there is none
  // Norms of each warp's columns.
  float added[kWarps];       // N
  float transition[kWarps];  // M
};

// Where a worker's range starts under Stream-K: before this chunk of this work tile.
struct RangeStart {
  int32_t tile;
  int32_t chunk;
};

// One warp's part of a state, on its way to the worker that finishes the item.
struct alignas(128) PartialState {
  float entries[64][32];
  uint32_t ready;
};
inline constexpr int kBlockPartials = 8;

struct Counts {
  int32_t halves;    // of a head, in each block that gives outputs
  int32_t stream_k;  // 0: they take the items in waves, and there are no ranges
  int32_t segments;
  int32_t summaries;
  int32_t splits;
  uint32_t tickets;  // that blocks have taken
  int32_t doubts;    // not zero if any window failed its check
};

// What the kernel needs for the layer, from the pass that convolves q and k. The first two have
// rows of HV V floats.
struct FusedLayer {
  static constexpr int kBiasRow = DELTARULE_MAX_CONV_WIDTH;
  static constexpr int kNormRow = kBiasRow + 1;

  float* filters = nullptr;    // half of each tap, oldest first; half the bias; the norm's weight
  float* histories = nullptr;  // of each sequence, oldest first
  float* gates = nullptr;      // if they are scalar: [B, HV, T] pairs of the log decay and beta
};
inline constexpr int kFilterRows = FusedLayer::kNormRow + 1;
inline constexpr int kHistoryRows = DELTARULE_MAX_CONV_WIDTH - 1;

struct Plan {
  // If not zero, two blocks share each item, and the first gives this share of its outputs.
  float lead_share = 0;
  bool scheduled = false;  // a first kernel shares out the work, and splits sequences if that pays
  bool has_windows = false;
  // Whether its blocks may start as those of the kernel before end. A cluster then often lies
  // across two TPCs, which costs up to a tenth where the code overfills the instruction cache.
  bool overlaps_prior = true;
  uint8_t likely_halves = 1;  // of a head in each block; the scheduler may choose the other shape
  CostModel model;

  // Offsets in the workspace, which starts with Counts.
  size_t segments_at = 0;
  size_t summaries_at = 0;
  size_t splits_at = 0;
  size_t ranges_at = 0;
  size_t partials_at = 0;
  size_t windows_at = 0;
  size_t doubts_at = 0;
  size_t boundaries_at = 0;
  size_t workspace_bytes = 0;

  // A block holds 1 or 2 halves of a head's value columns, which zeros pad to a multiple of 128.
  [[nodiscard]] bool launches(int32_t halves) const {
    return model.outputs[halves - 1].items_per_segment > 0;
  }
  [[nodiscard]] bool may_split() const { return model.boundary_capacity > 0; }
};

// A checkpoint shifts the chunks after it, and a cut would shift them back, which shows in the
// bits.
DELTARULE_SHARED bool may_cut_between_chunks(const Problem& problem) {
  return !problem.invariant || !problem.checkpoints.present();
}

// Such heads have a kernel of their own, which leaves out the products with the padding.
inline bool has_few_keys(const Problem& problem) { return problem.key_dim <= kGroupColumns; }

// One state warpgroup can hold such a head.
DELTARULE_SHARED bool is_narrow(const Problem& problem) {
  return problem.value_dim <= kGroupColumns;
}

// Blocks that share the value columns of one head.
inline int32_t column_parts(const Problem& problem, int32_t halves) {
  return ceil_div(problem.value_dim, kHeadDim) * 2 / halves;
}

bool accepts(const Problem& problem, const Chip& chip);
// With the convolution of v and the gated norm inside it.
bool accepts_layer(const Problem& problem, const Chip& chip);
// Whether padding the heads costs more than the two-pass prefill does.
bool pads_too_much(const Problem& problem, const Chip& chip);
Plan make_plan(const Problem& problem, const Chip& chip);

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
