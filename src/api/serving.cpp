// A layer that is not fused runs as three steps: the convolution into a buffer, the recurrence from
// that buffer, and the norm in place.
#include "api/serving.hpp"

#include <cstddef>
#include <memory>

#include "cpu/serving/backend.hpp"

namespace deltarule::detail {
namespace {

size_t convolved_bytes(const Problem& problem) {
  const size_t bytes = static_cast<size_t>(problem.batch * problem.tokens) *
                       problem.serving.convolution.channels * element_bytes(problem.q.dtype);
  return ceil_div(bytes, kWorkspaceAlignment) * kWorkspaceAlignment;
}

// The problem without its layer. `convolved` is null while planning.
Problem recurrence_of(const Problem& problem, const void* convolved) {
  Problem recurrence = problem;
  recurrence.serving.convolution = {};
  recurrence.serving.norm = {};
  recurrence.has_serving = problem.serving.has_drafts();
  if (!problem.serving.convolution.present()) {
    return recurrence;
  }
  auto address = reinterpret_cast<uintptr_t>(convolved);
  for (TokenView* view : {&recurrence.q, &recurrence.k, &recurrence.v}) {
    view->data = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    view->head_stride = view == &recurrence.v ? problem.value_dim : problem.key_dim;
    view->token_stride = problem.serving.convolution.channels;
    view->batch_stride = problem.tokens * view->token_stride;
    address += view->heads * view->head_stride * element_bytes(view->dtype);
  }
  return recurrence;
}

Status run_steps_on_cpu(const Problem& problem, const ServingCall& call,
                        const deltarule_context& context) {
  const deltarule_isa isa = call.recurrence.cpu.isa;
  const auto convolved = std::make_unique_for_overwrite<std::byte[]>(call.convolved_bytes);
  if (problem.serving.convolution.present()) {
    cpu::run_convolution(problem, convolved.get(), isa, context);
  }
  const Problem recurrence = recurrence_of(problem, convolved.get());
  if (recurrence.has_serving) {
    cpu::run_drafts(recurrence, isa, context);
  } else {
    DELTARULE_TRY(run_on_cpu(recurrence, call.recurrence, context));
  }
  if (problem.serving.norm.present()) {
    cpu::run_gated_norm(problem, isa, context);
  }
  return {};
}

}  // namespace

Status choose_serving_route(const Problem& problem, deltarule_algorithm algorithm,
                            const deltarule_context& context, ServingCall& call,
                            deltarule_plan& plan) {
  const Problem recurrence = recurrence_of(problem, nullptr);
  if (recurrence.has_serving && algorithm == DELTARULE_ALGORITHM_CHUNKED) {
    return {DELTARULE_UNSUPPORTED,
            "algorithm: expected auto or recurrent with drafts, got chunked"};
  }
  DELTARULE_TRY(choose_route(recurrence,
                             recurrence.has_serving ? DELTARULE_ALGORITHM_RECURRENT : algorithm,
                             context, call.recurrence));
  plan = call.recurrence.plan;
  call.convolved_bytes = convolved_bytes(problem);
  if (context.device != DELTARULE_CPU) {
    return {DELTARULE_UNSUPPORTED, "context.device: expected the CPU with drafts or a layer"};
  }
  return {};
}

Status run_serving(const Problem& problem, const ServingCall& call,
                   const deltarule_context& context, const Regions& regions) {
  DELTARULE_TRY(regions.check_not_null());
  if (problem.value_heads == 0 || (problem.sequences == 0 && problem.batch * problem.tokens == 0)) {
    return {};
  }
  return run_steps_on_cpu(problem, call, context);
}

}  // namespace deltarule::detail
