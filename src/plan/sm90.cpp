#include "plan/sm90.hpp"

#include <algorithm>
#include <limits>

#include "plan/plan.hpp"
#include "plan/tiles.hpp"

namespace deltarule::detail {
namespace {

using sm90::CostModel;
using sm90::kChunk;
using sm90::kHeadDim;

constexpr int64_t kIndexLimit = int64_t{1} << 30;  // rows, slots and items are counted in 32 bits

// A [V, K] state moves two keys at a time.
bool moves_as_fragments(const StateView& view) {
  return view.slots < kIndexLimit && (view.value_stride == 1 || moves_in_pairs(view));
}

// Per-channel decay is folded into q and k, which only bf16 has the range for.
bool accepts_gates(const Problem& problem) {
  if (problem.variant == Variant::kScalar) {
    return true;
  }
  const auto bf16_tiles = [](const TokenView& view) {
    return view.dtype == DELTARULE_BF16 && loads_as_tiles(view);
  };
  return problem.q.dtype == DELTARULE_BF16 && loads_as_tiles(problem.g) && problem.gate_cap >= 0 &&
         (problem.variant == Variant::kChannelDecay ||
          (bf16_tiles(problem.beta) && bf16_tiles(problem.w)));
}

int32_t most_state_groups(const Problem& problem) {
  return problem.variant == Variant::kScalar ? 2 : 1;
}

// The times are those of an H100 SXM; only their ratios matter.
CostModel cost_model(const Problem& problem, const Chip& chip, int32_t groups,
                     int32_t summary_groups) {
  const int32_t heads = problem.value_heads;
  CostModel model;
  model.blocks = chip.multiprocessors;
  if (problem.variant == Variant::kScalar) {
    model.outputs = {heads * 2 / groups, groups == 1 ? 1.15F : 1.8F, 2.0F * groups};
    model.summaries = {heads * 4 / summary_groups, summary_groups == 1 ? 0.8F : 1.2F, 2.0F};
  } else {
    model.outputs = {heads * 2, 2.2F, 2.0F};
    model.summaries = {heads * 4, 1.7F, 2.0F};
  }
  // Past two waves of segments, more of them cannot fill the chip any better.
  const int64_t chunks = ceil_div<int64_t>(problem.batch * problem.tokens, kChunk);
  model.boundary_capacity = static_cast<int32_t>(
      std::min<int64_t>(2 * chip.multiprocessors / heads, chunks / sm90::kFewestPieceChunks));
  return model;
}

// A guess at the batch, in chunks: `count` long sequences, and the others sharing what is left.
struct Lengths {
  int32_t longest = 0;
  int32_t count = 0;
  int32_t other = 0;
  int32_t other_count = 0;
};

int32_t chunks_in(int64_t tokens) {
  return static_cast<int32_t>(std::max<int64_t>(1, ceil_div<int64_t>(tokens, kChunk)));
}

Lengths even_lengths(const Problem& problem) {
  return {chunks_in(problem.batch * problem.tokens / problem.sequences),
          static_cast<int32_t>(problem.sequences)};
}

Lengths one_long_sequence(const Problem& problem) {
  return {chunks_in(problem.tokens), 1, 1, static_cast<int32_t>(problem.sequences - 1)};
}

float fastest_us(const CostModel& model, const Lengths& lengths, bool split) {
  const int32_t most_pieces = split ? std::min(sm90::kMostPieces, model.boundary_capacity) : 1;
  float fastest = std::numeric_limits<float>::infinity();
  for (int32_t pieces = 1; pieces <= std::max(1, most_pieces); ++pieces) {
    sm90::Cut cut{.limit = ceil_div(lengths.longest, pieces)};
    cut.add(lengths.longest, lengths.count);
    cut.add(lengths.other, lengths.other_count);
    fastest = std::min(fastest, sm90::predicted_us(model, cut));
  }
  return fastest;
}

struct Candidate {
  int32_t groups = 1;
  int32_t summary_groups = 1;
  float us = std::numeric_limits<float>::infinity();
};

Candidate best_shape(const Problem& problem, const Chip& chip, const Lengths& lengths, bool split) {
  Candidate best;
  for (int32_t groups = 1; groups <= most_state_groups(problem); ++groups) {
    for (int32_t summary = 1; summary <= most_state_groups(problem); ++summary) {
      const float us = fastest_us(cost_model(problem, chip, groups, summary), lengths, split);
      if (us < best.us) {
        best = {groups, summary, us};
      }
    }
  }
  return best;
}

// Launching the split's kernels costs a few microseconds even when the device decides against it,
// so a batch that is only possibly lopsided must stand to gain much.
bool lopsided_batch_needs_split(const Problem& problem, const Chip& chip) {
  constexpr float kWorthwhileGain = 2;
  const Lengths lengths = one_long_sequence(problem);
  return problem.cu_seqlens.present() &&
         best_shape(problem, chip, lengths, false).us >
             kWorthwhileGain * best_shape(problem, chip, lengths, true).us;
}

void lay_out_workspace(const Problem& problem, Sm90Plan& plan) {
  constexpr size_t kStateBytes = sizeof(float) * kHeadDim * kHeadDim;
  const auto capacity = static_cast<size_t>(plan.model.boundary_capacity);
  size_t used = sizeof(Sm90Counts);
  const auto reserve = [&](size_t bytes) {
    const size_t at = ceil_div(used, kWorkspaceAlignment) * kWorkspaceAlignment;
    used = at + bytes;
    return at;
  };
  plan.segments_at = reserve((problem.sequences + capacity) * sizeof(Sm90Segment));
  plan.summaries_at = reserve(capacity * sizeof(Sm90Segment));
  plan.splits_at = reserve(capacity * sizeof(Sm90Split));
  plan.boundaries_at = reserve(2 * capacity * problem.value_heads * kStateBytes);
  plan.workspace_bytes = used;
}

}  // namespace

// The scale joins an exponent, so it must be positive.
bool sm90_accepts(const Problem& problem, const Chip& /*chip*/) {
  return problem.key_dim == kHeadDim && problem.value_dim == kHeadDim &&
         element_bytes(problem.q.dtype) == 2 && problem.state_limit == 0 && problem.scale > 0 &&
         problem.batch * problem.tokens < kIndexLimit &&
         4 * problem.sequences * problem.value_heads < kIndexLimit && loads_as_tiles(problem.q) &&
         loads_as_tiles(problem.k) && loads_as_tiles(problem.v) && loads_as_tiles(problem.out) &&
         accepts_gates(problem) && moves_as_fragments(problem.initial_state) &&
         moves_as_fragments(problem.final_state) && moves_as_fragments(problem.checkpoints);
}

Sm90Plan plan_sm90(const Problem& problem, const Chip& chip) {
  const bool can_order = problem.sequences <= sm90::kMostOrderedSequences;
  Candidate shape = best_shape(problem, chip, even_lengths(problem), false);
  bool split = false;
  if (can_order && !problem.invariant) {
    const Candidate cut = best_shape(problem, chip, even_lengths(problem), true);
    split = cut.us < shape.us || lopsided_batch_needs_split(problem, chip);
    shape = cut.us < shape.us || !split
                ? cut
                : best_shape(problem, chip, one_long_sequence(problem), true);
  }

  Sm90Plan plan;
  plan.state_groups = shape.groups;
  plan.summary_state_groups = shape.summary_groups;
  plan.model = cost_model(problem, chip, shape.groups, shape.summary_groups);
  if (!split) {
    plan.model.boundary_capacity = 0;
  }
  const bool several_waves =
      problem.sequences * plan.model.outputs.items_per_segment > chip.multiprocessors;
  plan.scheduled = split || (can_order && problem.cu_seqlens.present() && several_waves);
  if (plan.scheduled) {
    lay_out_workspace(problem, plan);
  }
  return plan;
}

}  // namespace deltarule::detail
