#include "plan/prefill_two_pass_cuts.hpp"

#include <algorithm>
#include <utility>

#include "plan/prefill_two_pass_shapes.hpp"

namespace deltarule::detail::gpu::prefill::two_pass {
namespace {

// As on an H200. Up to four whole strips each have a scheduler to themselves.
PassCost cost_of(const Problem& problem, const ScanShape& shape) {
  const int32_t blocks = problem.value_heads * shape.slices;
  const bool crowded = shape.strips > 4;
  if (shape.slabs) {
    return {blocks, 6, shape.strips == 1 ? 0.7F : 0.95F};
  }
  if (shape.summarises) {
    return crowded ? PassCost{blocks, 9, 1.3F} : PassCost{blocks, 7, 0.8F};
  }
  const float chunk_us = (shape.strips < 4 ? 1.15F : 1.25F) + (shape.stages > 2 ? 0.0F : 0.15F);
  return crowded ? PassCost{blocks, 9, 2.05F} : PassCost{blocks, 7, chunk_us};
}

// Equal sequences, as the host imagines a batch.
struct Batch {
  int32_t sequences;
  int32_t chunks;  // of each

  [[nodiscard]] Tally tally(int32_t most) const {
    Tally sums{};
    sums.add(sequences, chunks, most);
    return sums;
  }
  [[nodiscard]] float whole_us(const PieceModel& model) const {
    return model.scan_us(tally(chunks), chunks);
  }
  // The least time, and the ways that give it.
  [[nodiscard]] std::pair<float, int32_t> best_cut(const PieceModel& model) const {
    std::pair best{model.us(tally(chunks), chunks, 1), 1};
    for (int32_t ways = 2; ways <= std::min(kMostWays, model.capacity / sequences); ++ways) {
      const int32_t most = ceil_div(chunks, ways);
      best = std::min(best, {model.us(tally(most), most, ways), ways});
    }
    return best;
  }
};

// Both sizes are padded to whole strips, as the chain writes them.
StateView piece_states(const Problem& problem, const CutPlan& cuts, int64_t columns,
                       deltarule_state_layout layout) {
  const int64_t keys = round_up(problem.key_dim, kStripColumns);
  const bool key_major = layout == DELTARULE_STATE_KV;
  return {.slots = cuts.model.capacity,
          .slot_stride = problem.value_heads * keys * columns,
          .head_stride = keys * columns,
          .key_stride = key_major ? columns : 1,
          .value_stride = key_major ? 1 : keys,
          .dtype = DELTARULE_F32};
}

}  // namespace

// A state limit is not linear, and where the cuts fall shows in the bits. In fp32, whole strips are
// too slow to gain on slabs.
bool suits_cuts(const Problem& problem) {
  constexpr int64_t kMostSequences = 1024;  // that one block surveys in a few microseconds
  constexpr int64_t kFewestTokens = 512;
  constexpr int64_t kMostTokens = int64_t{1} << 30;
  return !problem.invariant && problem.state_limit == 0 && problem.q.dtype != DELTARULE_F32 &&
         problem.key_dim <= kMostCutKeys && problem.sequences <= kMostSequences &&
         problem.tokens >= kFewestTokens && problem.tokens <= kMostTokens;
}

// Replaces the plan's scan if cutting pays. The lengths of a packed batch are unknown here: they
// are probably even, but one sequence may have all the tokens.
void plan_cuts(const Problem& problem, const Chip& chip, Plan& plan) {
  constexpr float kEvenOdds = 8;
  constexpr int32_t kHeadColumns = 128;  // of which the pieces hold one for each multiprocessor
  const auto sequences = static_cast<int32_t>(problem.sequences);
  const auto chunks = static_cast<int32_t>(ceil_div<int64_t>(problem.tokens, kChunk));
  const bool packed = problem.cu_seqlens.present();
  const Batch even{sequences, packed ? ceil_div(chunks, sequences) : chunks};
  const Batch lopsided = packed ? Batch{1, chunks} : even;
  const int32_t strips = ceil_div(problem.value_dim, kStripColumns);
  const int32_t capacity =
      chip.multiprocessors / (problem.value_heads * ceil_div(problem.value_dim, kHeadColumns));
  PieceModel model{.multiprocessors = chip.multiprocessors,
                   .capacity = std::min(capacity, kMostWays * sequences),
                   .summary = {},
                   .chain = {problem.value_heads * strips, 3, 1.45F},
                   .scan = cost_of(problem, plan.scan)};
  if (model.capacity < 2 * lopsided.sequences) {
    return;
  }
  float least = kEvenOdds * even.whole_us(model) + lopsided.whole_us(model);
  const int32_t widest = most_strips(split_keys(problem).warp_keys, false);
  const auto whole = [&](int32_t most) { return with_strips(problem, std::min(most, strips)); };
  const ScanShape narrow = whole(widest / 2);
  const ScanShape slabs = suits_slabs(problem) ? with_slabs(problem, 2) : narrow;
  for (const ScanShape& scan : {plan.scan, slabs, whole(widest / 2 - 1), narrow, whole(widest)}) {
    if (scan.keys() != narrow.keys()) {
      continue;  // its records would not suit the summaries
    }
    model.scan = cost_of(problem, scan);
    for (const int32_t summary_strips : {widest / 2, widest}) {
      const ScanShape summary = with_strips(problem, summary_strips, true);
      model.summary = cost_of(problem, summary);
      const auto [lopsided_us, ways] = lopsided.best_cut(model);
      const float even_us = packed && sequences > 1 ? even.best_cut(model).first : lopsided_us;
      if (const float us = kEvenOdds * even_us + lopsided_us; ways > 1 && us < least) {
        least = us;
        plan.scan = scan;
        plan.cuts = {model, summary, Cut(chunks, ceil_div(chunks, ways)).ways};
      }
    }
  }
  if (plan.cuts.may_cut() && !plan.indexed) {
    plan.cuts.model.capacity = plan.cuts.ways * sequences;
  }
}

StateView summary_view(const Problem& problem, const CutPlan& cuts) {
  return piece_states(problem, cuts, int64_t{cuts.summary.slices} * cuts.summary.columns(),
                      DELTARULE_STATE_KV);
}

StateView start_view(const Problem& problem, const CutPlan& cuts) {
  return piece_states(problem, cuts, transition_column(problem), problem.state_layout);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
