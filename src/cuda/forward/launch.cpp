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

FusedLayer fused_layer_in(std::byte* workspace, const ForwardPlan& plan) {
  const auto table = [&](size_t at) { return reinterpret_cast<float*>(workspace + at); };
  return {table(plan.value_filters_at), table(plan.value_histories_at),
          plan.gates_at > 0 ? table(plan.gates_at) : nullptr};
}

Status launch_prefill(const Problem& prompts, const ForwardPlan& whole, const FusedLayer& layer,
                      SequenceEntry* table, const Queue& queue) {
  const CudaPlan& plan = whole.recurrence;
  return kHasSm90 && plan.kernel == CudaKernel::kFused
             ? prefill::fused_sm90::launch_prefill(
                   prompts, plan.fused, layer, whole.saves,
                   scheduler_screens(prompts, whole) ? table : nullptr, queue)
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

// A mixed batch measures slower if its screen overlaps either neighbour.
Overlap overlap_of_screen(const ForwardPlan& plan) {
  if (plan.recurrence.stepped_length >= 0) {
    return Overlap::kNone;
  }
  const bool precedes_fused_prefill =
      plan.recurrence.kernel == CudaKernel::kFused && !plan.flushes_log && !plan.convolves;
  return precedes_fused_prefill ? Overlap::kBoth : Overlap::kPrior;
}

}  // namespace

Status launch_forward(Problem problem, const ForwardPlan& plan, Queue queue) {
  auto* workspace = static_cast<std::byte*>(queue.workspace);
  auto* table = reinterpret_cast<SequenceEntry*>(workspace);
  if (plan.screens) {
    if (!scheduler_screens(problem, plan)) {
      DELTARULE_TRY(launch_screen(problem, overlap_of_screen(plan), queue));
    }
    problem.screened = table;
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
  const FusedLayer layer = fuses ? fused_layer_in(workspace, plan) : FusedLayer{};
  const Problem after = with_convolved_inputs(problem, convolved);
  if (kHasSm90 && fuses) {
    DELTARULE_TRY(prefill::fused_sm90::launch_input_pass(longer_than(problem, stepped), after,
                                                         plan.saves, layer, queue));
  } else if (plan.convolves) {
    DELTARULE_TRY(launch_convolution(problem, after, plan.saves, is_chunked(plan), queue));
  }
  const Problem recurrence = fuses ? after : without_layer(problem, convolved);
  if (is_chunked(plan)) {
    DELTARULE_TRY(launch_prefill(longer_than(recurrence, stepped), plan, layer, table, queue));
  }
  DELTARULE_TRY(launch_decode(problem, recurrence, plan, queue));
  return plan.normalises ? launch_gated_norm(problem, problem.out, queue) : Status{};
}

}  // namespace deltarule::detail::gpu
