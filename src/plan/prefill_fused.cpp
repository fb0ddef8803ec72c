#include "plan/prefill_fused.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <numeric>
#include <utility>

#include "plan/alignment.hpp"
#include "plan/plan.hpp"
#include "plan/workspace.hpp"

namespace deltarule::detail::gpu::prefill::fused_sm90 {
namespace {

constexpr int64_t kIndexLimit = int64_t{1} << 30;  // rows, slots and items are counted in 32 bits
constexpr size_t kStateBytes = sizeof(float) * kHeadDim * kHeadDim;

// A [V, K] state moves two keys at a time.
bool moves_as_fragments(const StateView& view) {
  return view.slots < kIndexLimit && (view.value_stride == 1 || moves_in_pairs(view));
}

// TMA pads rows with zeros, but under per-channel gates q, k and g do not come through it.
bool accepts_sizes(const Problem& problem) {
  constexpr int32_t kUnit = 16;
  const int32_t fewest_keys = problem.variant == Variant::kScalar ? kUnit : kHeadDim;
  return problem.key_dim >= fewest_keys && problem.key_dim <= kHeadDim &&
         problem.key_dim % kUnit == 0 && problem.value_dim % kUnit == 0;
}

// Such offsets take a third of the instructions.
bool has_narrow_strides(const Problem& problem, std::initializer_list<const TokenView*> views) {
  return std::ranges::all_of(views, [&](const TokenView* view) {
    return std::in_range<int32_t>(problem.batch > 1 ? view->batch_stride : 0) &&
           std::in_range<int32_t>(view->token_stride) && std::in_range<int32_t>(view->head_stride);
  });
}

// Per-channel decay is folded into q and k, which only bf16 has the range for.
bool accepts_gates(const Problem& problem) {
  if (problem.variant == Variant::kScalar) {
    return has_narrow_strides(problem, {&problem.g, &problem.beta});
  }
  const auto bf16_tiles = [](const TokenView& view) {
    return view.dtype == DELTARULE_BF16 && loads_as_tiles(view);
  };
  const auto has_narrow_rows = [](const TokenView* view) {
    return std::in_range<int32_t>(view->token_stride * int64_t{sizeof(float)});
  };
  return problem.v.dtype == DELTARULE_BF16 && loads_as_tiles(problem.g) && problem.gate_cap >= 0 &&
         std::ranges::all_of(std::array{&problem.q, &problem.k, &problem.g, &problem.beta},
                             has_narrow_rows) &&
         has_narrow_strides(problem, {&problem.beta}) &&
         (problem.variant == Variant::kChannelDecay ||
          (bf16_tiles(problem.beta) && bf16_tiles(problem.w)));
}

// The times are those of an H100 SXM; only their ratios matter.
CostModel cost_model(const Problem& problem, const Chip& chip) {
  const int32_t heads = problem.value_heads;
  CostModel model;
  model.blocks = std::min(chip.multiprocessors / 2 * 2, kMostBlocks);  // in clusters of two
  const auto outputs = [&](int32_t halves, float chunk_us, float item_us) {
    const int32_t items = heads * column_parts(problem, halves);
    return PassCost{items, chunk_us, item_us, std::gcd(items, model.blocks)};
  };
  if (has_few_keys(problem)) {
    model.outputs[0] = outputs(1, 1.2F, 4.0F);
    model.summaries = {heads * 2, 1.0F, 4.0F};
    if (is_narrow(problem)) {
      model.outputs[1] = outputs(2, 1.6F, 4.0F);
    }
    model.silent_chunk_us = 0.9F;
  } else if (problem.variant == Variant::kScalar && problem.serving.has_layer()) {
    model.outputs[0] = outputs(1, 2.3F, 4.0F);
    model.summaries = {heads * 2, 1.5F, 4.0F};
    model.silent_chunk_us = 1.4F;
  } else if (problem.variant == Variant::kScalar) {
    model.outputs[0] = outputs(1, 1.5F, 4.0F);
    model.outputs[1] = is_narrow(problem) ? outputs(2, 1.8F, 4.0F) : outputs(2, 2.85F, 6.0F);
    model.summaries = {heads * 2, 1.25F, 4.0F};
    model.silent_chunk_us = 1.08F;
  } else {
    model.outputs[0] = outputs(1, 2.3F, 4.0F);
    model.summaries = {heads * 2, 2.55F, 4.0F};
    model.silent_chunk_us = problem.serving.has_layer() ? 1.57F : 1.86F;
  }
  // Past two waves of segments, more of them cannot fill the chip any better.
  const int64_t chunks = ceil_div<int64_t>(problem.batch * problem.tokens, kChunk);
  model.boundary_capacity = static_cast<int32_t>(
      std::min<int64_t>(2 * chip.multiprocessors / heads, chunks / kFewestPieceChunks));
  return model;
}

// A guess at the batch, in chunks: `count` long sequences, and some of one chunk.
struct Lengths {
  int32_t longest = 0;
  int32_t count = 0;
  int32_t short_count = 0;
};

int32_t chunks_in(int64_t tokens) {
  return static_cast<int32_t>(std::max<int64_t>(1, ceil_div<int64_t>(tokens, kChunk)));
}

Lengths even_lengths(const Problem& problem) {
  return {chunks_in(problem.batch * problem.tokens / problem.sequences),
          static_cast<int32_t>(problem.sequences)};
}

Lengths one_long_sequence(const Problem& problem) {
  const int64_t others = problem.stepped_length > 0 ? 0 : problem.sequences - 1;
  return {chunks_in(problem.tokens), 1, static_cast<int32_t>(others)};
}

Cut cut_into(const Lengths& lengths, int32_t pieces) {
  Cut cut{.limit = ceil_div(lengths.longest, pieces),
          .segments = lengths.count + lengths.short_count,
          .chunks = int64_t{lengths.longest} * lengths.count + lengths.short_count};
  cut.split(lengths.longest, lengths.count);
  return cut;
}

float fastest_us(const CostModel& model, int32_t halves, const Lengths& lengths, bool split) {
  const int32_t most_pieces = split ? std::min(kMostPieces, model.boundary_capacity) : 1;
  float fastest = std::numeric_limits<float>::infinity();
  for (int32_t pieces = 1; pieces <= std::max(1, most_pieces); ++pieces) {
    fastest = std::min(fastest, predicted_us(model, halves, cut_into(lengths, pieces)));
  }
  return fastest;
}

struct Candidate {
  int32_t halves = 1;
  float us = std::numeric_limits<float>::infinity();
};

Candidate best_shape(const Problem& problem, const Chip& chip, const Lengths& lengths, bool split) {
  const CostModel model = cost_model(problem, chip);
  Candidate best;
  for (int32_t halves = 1; halves <= 2; ++halves) {
    const float us = fastest_us(model, halves, lengths, split);
    if (us < best.us) {
      best = {halves, us};
    }
  }
  return best;
}

// The leading block gives outputs for a share x of the chunks, at c each. The other passes those at
// s each and then gives the rest, so they end together when x c = x s + (1 - x) c.
float lead_share(const CostModel& half_heads) {
  const float outputs = half_heads.outputs[0].chunk_us;
  return outputs / (2 * outputs - half_heads.silent_chunk_us);
}

float shared_us(const Problem& problem, const Chip& chip, const Lengths& lengths) {
  constexpr float kCopyUs = 2;
  const CostModel model = cost_model(problem, chip);
  const PassCost& pass = model.outputs[0];
  if (2 * problem.sequences * pass.items_per_segment > model.blocks ||
      !may_cut_between_chunks(problem) || problem.overwrites_values) {
    return std::numeric_limits<float>::infinity();
  }
  const float chunks = std::ceil(static_cast<float>(lengths.longest) * lead_share(model));
  return chunks * pass.chunk_us + pass.item_us + kCopyUs;
}

// An overlap saves about 2 us a launch. Blocks that start beside a layer's input pass measure up to
// a quarter slower, and a mixed batch a sixth.
bool may_scatter(const Problem& problem, float us) {
  constexpr float kShortestUs = 40;
  return !problem.serving.has_layer() && (problem.variant == Variant::kScalar || us <= kShortestUs);
}

Plan shared_plan(const Problem& problem, const Chip& chip, float us) {
  Plan plan;
  plan.overlaps_prior = may_scatter(problem, us);
  plan.model = cost_model(problem, chip);
  plan.model.boundary_capacity = 0;
  plan.model.outputs[1] = {};
  plan.lead_share = lead_share(plan.model);
  if (problem.initial_state.present()) {
    plan.workspace_bytes = problem.sequences * problem.value_heads * problem.key_dim *
                           problem.value_dim * sizeof(float);
  }
  return plan;
}

void lay_out_workspace(const Problem& problem, Plan& plan) {
  const auto capacity = static_cast<size_t>(plan.model.boundary_capacity);
  Workspace parts;
  parts.reserve(sizeof(Counts));
  plan.segments_at = parts.reserve((problem.sequences + capacity) * sizeof(Segment));
  plan.summaries_at = parts.reserve(capacity * sizeof(Segment));
  plan.splits_at = parts.reserve(capacity * sizeof(Split));
  const auto blocks = static_cast<size_t>(plan.model.blocks);
  plan.ranges_at = parts.reserve((blocks + 1) * sizeof(RangeStart));
  plan.partials_at = parts.reserve(blocks * kBlockPartials * sizeof(PartialState));
  plan.windows_at = parts.reserve(capacity * problem.value_heads * sizeof(Window));
  plan.doubts_at = parts.reserve(problem.sequences * sizeof(int32_t));
  plan.boundaries_at = parts.reserve(2 * capacity * problem.value_heads * kStateBytes);
  plan.workspace_bytes = parts.used();
}

}  // namespace

// The scale joins an exponent, so it must be positive.
bool accepts(const Problem& problem, const Chip& /*chip*/) {
  return accepts_sizes(problem) && element_bytes(problem.q.dtype) == 2 &&
         problem.state_limit == 0 && problem.scale > 0 &&
         problem.batch * problem.tokens < kIndexLimit &&
         2 * problem.sequences * problem.value_heads * column_parts(problem, 1) < kIndexLimit &&
         loads_as_tiles(problem.q) && loads_as_tiles(problem.k) && loads_as_tiles(problem.v) &&
         loads_as_tiles(problem.out) && accepts_gates(problem) &&
         moves_as_fragments(problem.initial_state) && moves_as_fragments(problem.final_state) &&
         moves_as_fragments(problem.checkpoints);
}

// Only unit keys are fp16 beside bf16 values. A cluster must hold a whole row for its norm.
bool accepts_layer(const Problem& problem, const Chip& chip) {
  const GatedNorm& norm = problem.serving.norm;
  return problem.serving.convolution.present() && norm.gate.dtype == DELTARULE_BF16 &&
         problem.q.dtype == DELTARULE_F16 && problem.v.dtype == DELTARULE_BF16 &&
         loads_as_tiles(norm.gate) && problem.value_dim == kHeadDim &&
         has_narrow_strides(problem, {&problem.v, &problem.g, &problem.beta, &problem.w,
                                      &problem.out, &norm.gate}) &&
         std::in_range<int32_t>(int64_t{kFilterRows} * problem.value_heads * kHeadDim) &&
         problem.batch * problem.tokens * problem.value_heads < kIndexLimit &&
         accepts(problem, chip);
}

// Padding costs the same in every item, and shows once short sequences keep the chip full.
bool pads_too_much(const Problem& problem, const Chip& chip) {
  constexpr int32_t kFewestPaddedChunks = 20;
  return !problem.invariant && problem.variant == Variant::kScalar &&
         problem.value_dim % kHeadDim != 0 && problem.value_dim != kGroupColumns &&
         problem.sequences * problem.value_heads * column_parts(problem, 1) >
             2 * chip.multiprocessors &&
         even_lengths(problem).longest < kFewestPaddedChunks;
}

// The host cannot see a packed batch's lengths, so it plans for even ones, and lets the device
// choose among more if one long sequence would gain much by it. Each option costs a few
// microseconds of launches even when it is not taken.
Plan make_plan(const Problem& problem, const Chip& chip) {
  constexpr float kGainWorthASplit = 1.5F;
  constexpr float kGainWorthAShape = 1.2F;
  constexpr float kGainOverASplit = 1.03F;
  constexpr float kSchedulerUs = 9;
  const bool can_order = problem.sequences <= kMostOrderedSequences;
  const bool can_split = can_order && !problem.invariant && problem.value_dim <= kHeadDim;
  const bool uneven = can_order && problem.cu_seqlens.present() && problem.sequences > 1;
  const Lengths even = even_lengths(problem);
  const Lengths lopsided = uneven ? one_long_sequence(problem) : even;

  const Candidate expected = best_shape(problem, chip, even, can_split);
  const bool splits_even = expected.us < best_shape(problem, chip, even, false).us;
  const bool splits_lopsided = best_shape(problem, chip, lopsided, false).us >
                               kGainWorthASplit * best_shape(problem, chip, lopsided, can_split).us;
  // A split is priced without its windows, which usually spare a quarter of it, so it wins a tie.
  const float margin = splits_even && problem.g.present() ? kGainOverASplit : 1.0F;
  if (const float us = shared_us(problem, chip, even);
      margin * us < expected.us && !(uneven && splits_lopsided)) {
    return shared_plan(problem, chip, us);
  }
  const bool split = splits_even || splits_lopsided;
  const Candidate other = best_shape(problem, chip, lopsided, split);

  Plan plan;
  plan.model = cost_model(problem, chip);
  plan.likely_halves = static_cast<uint8_t>(expected.halves);
  // A rerun reads v again.
  plan.has_windows = split && problem.g.present() && !problem.overwrites_values;
  if (!split) {
    plan.model.boundary_capacity = 0;
  }
  const bool both_shapes =
      fastest_us(plan.model, expected.halves, lopsided, split) > kGainWorthAShape * other.us;
  if (!both_shapes) {
    plan.model.outputs[2 - expected.halves] = {};
  }
  const PassCost& pass = plan.model.outputs[expected.halves - 1];
  const bool crowded = problem.sequences * pass.items_per_segment > plan.model.blocks;
  const bool stream_k =
      can_order && stream_k_us(pass, cut_into(even, 1), plan.model.blocks) + kSchedulerUs <
                       waves_us(pass, even.count, even.longest, plan.model.blocks);
  plan.scheduled = split || both_shapes || stream_k || (uneven && crowded);
  plan.overlaps_prior = split || may_scatter(problem, expected.us);
  if (plan.scheduled) {
    lay_out_workspace(problem, plan);
  }
  return plan;
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
