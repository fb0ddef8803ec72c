#include "plan/decode_heads.hpp"

#include <algorithm>

#include "core/indices.hpp"

namespace deltarule::detail {
namespace {

constexpr int64_t kHeadAheadKiB = 8192;

int64_t longest_sequence(const Problem& problem) {
  const Serving& serving = problem.serving;
  if (serving.parents.present()) {
    return std::min<int64_t>(problem.tokens, tree_limit(problem));
  }
  return std::min<int64_t>(problem.tokens, serving.log.capacity);
}

}  // namespace

HeadPlan plan_heads(const Problem& problem, const Chip& chip) {
  const Serving& serving = problem.serving;
  const auto tokens = static_cast<int32_t>(longest_sequence(problem));
  HeadPlan plan;
  plan.staged_tokens = tokens;
  plan.record = record_layout(problem.key_dim, problem.value_dim, problem.g.per_channel,
                              problem.beta.per_channel);
  const int32_t columns = plan.record.decay - plan.record.value;
  plan.tile = choose_tile(problem);
  plan.indices = classify_indices(problem);
  plan.prefetch = plan_prefetch(problem, 1, kHeadAheadKiB);
  // The first blocks take long to reach their own look ahead, so a large batch starts with more.
  plan.prefetch.first = static_cast<int32_t>(
      std::min<int64_t>(plan.prefetch.first + plan.prefetch.ahead / 2, problem.sequences));
  plan.warps = std::min(columns / plan.tile.columns(), plan.tile.most_warps());
  plan.task_at = kLogHeaderFloats +
                 (serving.log.takes_tokens() ? serving.log.capacity : 0) * plan.record.query;
  plan.tokens_at = plan.task_at + 4 * ceil_div<int32_t>(sizeof(HeadTask), 16);
  plan.lineages_at = plan.tokens_at + tokens * plan.record.size;
  plan.shelf_at = plan.lineages_at + DELTARULE_MAX_DRAFTS;
  // A tree keeps each warp's tile on the shelf. Where those do not fit, fewer warps take turns.
  const int32_t shelved = serving.parents.present() ? plan.tile.cells() : 0;
  const auto bytes = [&] { return sizeof(float) * (plan.shelf_at + plan.warps * shelved); };
  while (plan.warps > 1 && bytes() > static_cast<size_t>(chip.shared_bytes)) {
    plan.warps = ceil_div(plan.warps, 2);
  }
  plan.shared_bytes = bytes();
  return plan;
}

}  // namespace deltarule::detail
