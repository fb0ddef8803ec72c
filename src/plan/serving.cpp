#include "plan/serving.hpp"

#include <algorithm>

#include "core/indices.hpp"
#include "core/stages.hpp"

namespace deltarule::detail {
namespace {

constexpr int32_t kLargestCluster = 8;
constexpr int64_t kHeadAheadKiB = 8192;
// Longer sequences gain more from the chunked kernels than from saving launches.
constexpr int64_t kLongestFusedSequence = 8;

int64_t longest_sequence(const Problem& problem) {
  const Serving& serving = problem.serving;
  if (serving.parents.present()) {
    return std::min<int64_t>(problem.tokens, tree_limit(problem));
  }
  return serving.log.takes_tokens() ? std::min<int64_t>(problem.tokens, serving.log.capacity)
                                    : problem.tokens;
}

}  // namespace

bool has_short_layer(const Problem& problem) {
  if (problem.invariant || problem.checkpoints.present() || problem.state_limit > 0) {
    return false;
  }
  return (problem.serving.logs_or_branches() && !may_outgrow_log(problem)) ||
         problem.tokens <= kLongestFusedSequence;
}

bool can_fuse_layer(const Problem& problem, const Chip& chip) {
  return has_short_layer(problem) && !may_outgrow_log(problem) &&
         plan_heads(problem, chip).shared_bytes <= static_cast<size_t>(chip.shared_bytes);
}

HeadPlan plan_heads(const Problem& problem, const Chip& chip) {
  const Serving& serving = problem.serving;
  const auto tokens = static_cast<int32_t>(longest_sequence(problem));
  HeadPlan plan;
  plan.staged_tokens = tokens;
  plan.record = record_layout(problem.key_dim, problem.value_dim, problem.g.per_channel,
                              problem.beta.per_channel);
  const int32_t columns = plan.record.decay - plan.record.value;
  plan.tile = choose_tile(problem);
  plan.prefetch = plan_prefetch(problem, 1, kHeadAheadKiB);
  // The first blocks take long to reach their own look ahead, so a large batch starts with more.
  plan.prefetch.first = static_cast<int32_t>(
      std::min<int64_t>(plan.prefetch.first + plan.prefetch.ahead / 2, problem.sequences));
  plan.warps = std::min(columns / plan.tile.columns(), plan.tile.most_warps());
  if (serving.convolution.state.present() && problem.qk_heads > 0) {
    const int32_t siblings = problem.value_heads / problem.qk_heads;
    plan.stores_history = siblings <= (chip.capability == 90 ? kLargestCluster : 1);
    plan.cluster_heads = plan.stores_history ? siblings : 1;
  }
  plan.task_at = kLogHeaderFloats +
                 (serving.log.takes_tokens() ? serving.log.capacity : 0) * plan.record.query;
  plan.tokens_at = plan.task_at + 4 * ceil_div<int32_t>(sizeof(HeadTask), 16);
  plan.outputs_at = plan.tokens_at + tokens * plan.record.size;
  plan.lineages_at = plan.outputs_at + (serving.norm.present() ? tokens * columns : 0);
  plan.histories_at = plan.lineages_at + DELTARULE_MAX_DRAFTS;
  const int32_t channels =
      serving.convolution.present() ? 2 * problem.key_dim + problem.value_dim : 0;
  plan.shelf_at = plan.histories_at + DELTARULE_MAX_CONV_WIDTH * channels;
  const int32_t shelf = serving.parents.present() ? plan.warps * plan.tile.cells() : 0;
  plan.shared_bytes = sizeof(float) * (plan.shelf_at + shelf);
  return plan;
}

}  // namespace deltarule::detail
