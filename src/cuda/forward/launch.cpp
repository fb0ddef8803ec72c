// Launches the stages of a forward call in order.
#include <cstddef>

#include "core/stages.hpp"
#include "cuda/backend.hpp"
#include "cuda/decode/backend.hpp"
#include "cuda/layer/backend.hpp"
#include "cuda/screen/screen.hpp"

namespace deltarule::detail::gpu {
namespace {

using prefill::fused_sm90::FusedLayer;

Status launch_prefill(const Problem& prompts, const ForwardPlan& whole, const FusedLayer& layer,
                      const Queue& queue) {
  const CudaPlan& plan = whole.recurrence;
  return kHasSm90 && plan.kernel == CudaKernel::kFused
             ? prefill::fused_sm90::launch_prefill(prompts, plan.fused, layer, whole.saves, queue)
             : prefill::two_pass::launch_prefill(prompts, plan.two_pass, queue);
}

// `problem` has its layer, and `recurrence` has none.
Status launch_decode(const Problem& problem, const Problem& recurrence, const ForwardPlan& plan,
                     const Queue& queue) {
  if (problem.sequences == 0 && !problem.cu_seqlens.present()) {
    return {};
  }
  const int64_t longest = longest_decode(plan);
  switch (plan.decode) {
    case DecodeKernel::kStrips:
      return launch_strips(recurrence, queue, longest);
    case DecodeKernel::kDirect:
      return launch_direct(recurrence, queue, longest);
    case DecodeKernel::kDirectLayer:
      return launch_direct_layer(problem, queue, longest);
    case DecodeKernel::kHeads:
      return launch_heads(recurrence, queue, longest);
    default:
      return {};
  }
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
  const int64_t stepped = plan.recurrence.stepped_length;
  if (plan.flushes_log) {
    DELTARULE_TRY(launch_flush(
        problem.serving.log.only_flushes ? problem : longer_than(problem, stepped), queue));
  }
  Convolved convolved = plan.convolved;
  convolved.buffer = workspace + plan.convolved_at;
  const bool fuses = convolved.values == Convolved::Values::kUntouched;
  const FusedLayer layer =
      fuses ? FusedLayer{reinterpret_cast<float*>(workspace + plan.value_filters_at),
                         reinterpret_cast<float*>(workspace + plan.value_histories_at)}
            : FusedLayer{};
  if (plan.convolves) {
    DELTARULE_TRY(launch_convolution(longer_than(problem, fuses ? stepped : -1),
                                     with_convolved_inputs(problem, convolved), plan.saves,
                                     is_chunked(plan), layer, queue));
  }
  const Problem recurrence =
      fuses ? with_convolved_inputs(problem, convolved) : without_layer(problem, convolved);
  if (is_chunked(plan)) {
    DELTARULE_TRY(launch_prefill(longer_than(recurrence, stepped), plan, layer, queue));
  }
  DELTARULE_TRY(launch_decode(problem, recurrence, plan, queue));
  return plan.normalises ? launch_gated_norm(problem, problem.out, queue) : Status{};
}

}  // namespace deltarule::detail::gpu
