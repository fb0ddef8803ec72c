// Launches the stages of a forward call in order.
#include <cstddef>

#include "core/stages.hpp"
#include "cuda/backend.hpp"
#include "cuda/decode/backend.hpp"
#include "cuda/screen/screen.hpp"

namespace deltarule::detail::gpu {
namespace {

Status launch_recurrence(const Problem& problem, const ForwardPlan& plan, const Queue& queue) {
  const CudaPlan& recurrence = plan.recurrence;
  const Problem prompts = longer_than(problem, recurrence.stepped_length);
  if (plan.flushes_log) {
    DELTARULE_TRY(launch_flush(problem.serving.log.only_flushes ? problem : prompts, queue));
  }
  if (is_chunked(plan)) {
    DELTARULE_TRY(recurrence.kernel == CudaKernel::kFused
                      ? prefill::fused_sm90::launch_prefill(prompts, recurrence.fused, queue)
                      : prefill::two_pass::launch_prefill(prompts, recurrence.two_pass, queue));
    if (recurrence.stepped_length < 0) {
      return {};
    }
  }
  const int64_t longest = is_chunked(plan) ? recurrence.stepped_length : INT64_MAX;
  return plan.runs_heads ? launch_heads(problem, queue, longest)
                         : launch_step(problem, queue, longest);
}

}  // namespace

Status launch_forward(Problem problem, const ForwardPlan& plan, Queue queue) {
  auto* workspace = static_cast<std::byte*>(queue.workspace);
  if (plan.screens) {
    // The decode kernel of a mixed batch waits for nothing, so the call's first kernel must.
    const bool overlaps_prior = plan.recurrence.stepped_length < 0;
    DELTARULE_TRY(launch_screen(problem, overlaps_prior, queue));
    problem.screened = reinterpret_cast<const SequenceEntry*>(workspace);
  }
  queue.workspace = workspace + plan.recurrence_at;
  if (plan.fuses_layer || !problem.serving.has_layer()) {
    return launch_recurrence(problem, plan, queue);
  }
  void* convolved = workspace + plan.convolved_at;
  if (problem.serving.convolution.present()) {
    DELTARULE_TRY(launch_convolution(problem, convolved, queue));
  }
  DELTARULE_TRY(launch_recurrence(without_layer(problem, convolved, problem.q.dtype), plan, queue));
  return problem.serving.norm.present() ? launch_gated_norm(problem, queue) : Status{};
}

}  // namespace deltarule::detail::gpu
