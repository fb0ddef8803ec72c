// A layer that is not fused runs as three steps: the convolution into a buffer, the recurrence from
// that buffer, and the norm in place.
#include "api/serving.hpp"

#include <cstddef>
#include <memory>
#include <string>

#include "api/gpu_call.hpp"
#include "cpu/serving/backend.hpp"
#include "cuda/decode/backend.hpp"
#include "plan/serving.hpp"

namespace deltarule::detail {
namespace {

size_t convolved_bytes(const Problem& problem, int32_t dtype) {
  const size_t bytes = static_cast<size_t>(problem.batch * problem.tokens) *
                       problem.serving.convolution.channels * element_bytes(dtype);
  return ceil_div(bytes, kWorkspaceAlignment) * kWorkspaceAlignment;
}

// The problem without its layer. `convolved` is null while planning.
Problem recurrence_of(const Problem& problem, const void* convolved, int32_t dtype) {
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
    view->dtype = dtype;
    view->head_stride = view == &recurrence.v ? problem.value_dim : problem.key_dim;
    view->token_stride = problem.serving.convolution.channels;
    view->batch_stride = problem.tokens * view->token_stride;
    address += view->heads * view->head_stride * element_bytes(view->dtype);
  }
  return recurrence;
}

Status check_fits_block(const Problem& recurrence, const Chip& chip) {
  const size_t needed = plan_heads(recurrence, chip).shared_bytes;
  if (needed > static_cast<size_t>(chip.shared_bytes)) {
    return {DELTARULE_UNSUPPORTED,
            "drafts: expected a log capacity and a count of drafts that fit this GPU's " +
                std::to_string(chip.shared_bytes) + " bytes of shared memory, got ones that need " +
                std::to_string(needed)};
  }
  return {};
}

size_t gpu_workspace_bytes(const ServingCall& call) {
  return call.fused ? 0 : call.convolved_bytes + call.recurrence.cuda.workspace_bytes;
}

Status run_steps_on_cpu(const Problem& problem, const ServingCall& call,
                        const deltarule_context& context) {
  const deltarule_isa isa = call.recurrence.cpu.isa;
  const auto convolved = std::make_unique_for_overwrite<std::byte[]>(call.convolved_bytes);
  if (problem.serving.convolution.present()) {
    cpu::run_convolution(problem, convolved.get(), call.convolved_type, isa, context);
  }
  const Problem recurrence = recurrence_of(problem, convolved.get(), call.convolved_type);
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

// A template, so that a build without CUDA never refers to the kernels.
template <typename Queue>
Status launch_steps(const Problem& problem, const ServingCall& call, Queue queue) {
  if (call.fused) {
    return launch_heads(problem, queue);
  }
  if (problem.serving.convolution.present()) {
    DELTARULE_TRY(launch_convolution(problem, queue.workspace, queue));
  }
  const Problem recurrence = recurrence_of(problem, queue.workspace, call.convolved_type);
  queue.workspace = static_cast<std::byte*>(queue.workspace) + call.convolved_bytes;
  DELTARULE_TRY(needs_head_kernel(recurrence)
                    ? launch_heads(recurrence, queue)
                    : launch_on_gpu(recurrence, call.recurrence.cuda, queue));
  return problem.serving.norm.present() ? launch_gated_norm(problem, queue) : Status{};
}

}  // namespace

Status choose_serving_route(const Problem& problem, deltarule_algorithm algorithm,
                            const deltarule_context& context, ServingCall& call,
                            deltarule_plan& plan) {
  // As in the fused kernel. Rounding would show wherever a token's q . k nearly cancels.
  const bool unrounded = context.device == DELTARULE_CPU && has_short_layer(problem);
  call.convolved_type = unrounded ? DELTARULE_F32 : problem.q.dtype;
  const Problem recurrence = recurrence_of(problem, nullptr, call.convolved_type);
  if (recurrence.has_serving && algorithm == DELTARULE_ALGORITHM_CHUNKED) {
    return {DELTARULE_UNSUPPORTED,
            "algorithm: expected auto or recurrent with drafts, got chunked"};
  }
  DELTARULE_TRY(choose_route(recurrence,
                             recurrence.has_serving ? DELTARULE_ALGORITHM_RECURRENT : algorithm,
                             context, call.recurrence));
  plan = call.recurrence.plan;
  call.convolved_bytes = convolved_bytes(problem, call.convolved_type);
  if (context.device == DELTARULE_CPU) {
    return {};
  }
  const Chip& chip = call.recurrence.chip;
  if (needs_head_kernel(recurrence)) {
    DELTARULE_TRY(check_fits_block(recurrence, chip));
    plan.kernel = "cuda_drafts";
  }
  call.fused = problem.serving.has_layer() && plan.algorithm == DELTARULE_ALGORITHM_RECURRENT &&
               can_fuse_layer(problem, chip);
  if (call.fused) {
    plan.kernel = "cuda_layer";
  }
  plan.workspace_bytes = padded_workspace(gpu_workspace_bytes(call));
  return {};
}

Status run_serving(const Problem& problem, const ServingCall& call,
                   const deltarule_context& context, const Regions& regions) {
  DELTARULE_TRY(regions.check_not_null());
  if (problem.value_heads == 0 || (problem.sequences == 0 && problem.batch * problem.tokens == 0)) {
    return {};
  }
  if (context.device == DELTARULE_CPU) {
    return run_steps_on_cpu(problem, call, context);
  }
  return run_on_gpu(context, call.recurrence.chip, gpu_workspace_bytes(call), regions,
                    [&](const auto& queue) { return launch_steps(problem, call, queue); });
}

}  // namespace deltarule::detail
