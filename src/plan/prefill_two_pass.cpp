#include "plan/prefill_two_pass.hpp"

#include <algorithm>
#include <limits>

#include "plan/plan.hpp"
#include "plan/prefill_two_pass_cuts.hpp"
#include "plan/prefill_two_pass_shapes.hpp"
#include "plan/workspace.hpp"

namespace deltarule::detail::gpu::prefill::two_pass {
namespace {

// The most value heads of one q/k head, up to `most`, that divide them evenly.
int32_t count_siblings(const Problem& problem, int64_t most) {
  const int32_t ratio =
      problem.variant == Variant::kScalar ? problem.value_heads / std::max(problem.qk_heads, 1) : 1;
  auto siblings = static_cast<int32_t>(std::max<int64_t>(std::min<int64_t>(most, ratio), 1));
  while (ratio % siblings != 0) {
    --siblings;
  }
  return siblings;
}

// Few records get teams, as large as can all run at once. Many get as many siblings to a warp as
// still leave every multiprocessor its fill.
void share_out_records(const Problem& problem, const Chip& chip, Plan& plan) {
  constexpr int64_t kFillingWarps = 24;
  const bool per_channel = problem.variant != Variant::kScalar;
  const int64_t records = plan.chunks * problem.value_heads;
  const int32_t slabs = ceil_div(
      problem.key_dim, per_channel ? kSlabKeys : kScalarSlabWidth / element_bytes(problem.q.dtype));
  const int64_t room = int64_t{resident_prepare_warps(per_channel)} * chip.multiprocessors;
  // A team's size sets the order of the sums over keys.
  for (plan.team = problem.invariant ? 1 : kPrepareWarps; plan.team > 1; plan.team /= 2) {
    plan.siblings = count_siblings(problem, plan.team);
    if (plan.team <= slabs && records / plan.siblings * plan.team <= room) {
      return;
    }
  }
  plan.siblings = count_siblings(problem, records / (kFillingWarps * chip.multiprocessors));
}

}  // namespace

bool accepts(const Problem& problem, const Chip& chip) {
  constexpr int64_t kMaxCount = std::numeric_limits<int32_t>::max() - kChunk;
  const int64_t heads = std::max(problem.value_heads, 1);
  const int64_t strips = std::max(ceil_div(problem.value_dim, kStripColumns), 1);
  return chip.shared_bytes >= kMaxSharedBytes && !problem.token_states.present() &&
         problem.tokens <= kMaxCount && problem.sequences <= kMaxCount / heads / strips &&
         chunk_bound(problem) <= kMaxCount / heads;
}

Plan make_plan(const Problem& problem, const Chip& chip, bool hopper) {
  Plan plan;
  plan.scan = choose_scan(problem, chip, hopper);
  plan.indexed = is_indexed(problem);
  plan.chunks = chunk_bound(problem);
  if (!(hopper && suits_wgmma(problem)) && suits_cuts(problem)) {
    plan_cuts(problem, chip, plan);
  }
  share_out_records(problem, chip, plan);

  Workspace parts;
  parts.reserve(plan.chunks * problem.value_heads * plan.scan.record_bytes());
  if (plan.indexed) {
    plan.chunk_table = parts.reserve(plan.chunks * int64_t{sizeof(ChunkRows)});
    plan.first_chunks = parts.reserve(problem.sequences * int64_t{sizeof(int32_t)});
  }
  if (plan.scan.slabs && problem.q.dtype == DELTARULE_F32) {
    const int32_t operands =
        problem.variant == Variant::kScalar ? 2 * problem.qk_heads : 3 * problem.value_heads;
    plan.chunk_slabs = operands * plan.scan.key_groups;
    plan.operands = parts.reserve(plan.chunks * plan.chunk_slabs * int64_t{sizeof(SplitSlab)});
  } else if (problem.variant != Variant::kScalar) {
    plan.operand_keys = round_up(problem.key_dim, kSlabKeys);
    const int64_t bytes = problem.value_heads * problem.batch * problem.tokens * plan.operand_keys *
                          element_bytes(problem.q.dtype);
    plan.operand_bytes = static_cast<size_t>(bytes);
    plan.operands = parts.reserve(3 * bytes);
  } else if (plan.scan.splits_rows) {
    plan.operand_keys = 2 * plan.scan.keys();
    const int64_t bytes = problem.qk_heads * problem.batch * problem.tokens * plan.operand_keys *
                          element_bytes(DELTARULE_F16);
    plan.operand_bytes = static_cast<size_t>(bytes);
    plan.operands = parts.reserve(2 * bytes);
  }
  if (plan.cuts.may_cut()) {
    const auto bytes = [](const StateView& view) {
      return view.slots * view.slot_stride * kFloatBytes;
    };
    const int64_t listed = plan.indexed ? plan.cuts.model.capacity + problem.sequences : 0;
    plan.piece_table = parts.reserve(listed * int64_t{sizeof(Piece)});
    plan.summaries = parts.reserve(bytes(summary_view(problem, plan.cuts)));
    plan.starts = parts.reserve(bytes(start_view(problem, plan.cuts)));
  }
  plan.workspace_bytes = parts.used();
  return plan;
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
