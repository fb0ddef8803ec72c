// The backward entry points: check, plan, run.
#include "api/backward.hpp"

#include "api/boundary.hpp"
#include "api/gpu_call.hpp"
#include "api/screen.hpp"
#include "cpu/backward.hpp"
#include "cuda/backward/launch.hpp"
#include "plan/backward_layer.hpp"
#include "reference/backward.hpp"

namespace deltarule::detail {
namespace {

constexpr size_t kFirstGradientsBytes =
    offsetof(deltarule_gradients, initial_state) + sizeof(deltarule_tensor);

Status plan_on_gpu(BackwardCall& call) {
  const Problem& problem = call.problem;
  DELTARULE_TRY(select_chip(call.context, call.chip));
  gpu::backward::LayerPlan plan;
  if (problem.serving.has_layer()) {
    DELTARULE_TRY(plan_layer(problem, call.gradients, call.layer_gradients, call.saved, call.chip,
                             nullptr, plan));
  } else {
    DELTARULE_TRY(plan_rounds(problem, call.gradients, call.chip, nullptr, plan.rounds));
    plan.workspace_bytes = plan.rounds.workspace_bytes;
  }
  call.workspace_bytes = (problem.has_indices() ? screen_bytes(problem) : 0) + plan.workspace_bytes;
  call.plan.workspace_bytes = padded_workspace(call.workspace_bytes);
  call.plan.kernel = plan.rounds.kernel;
  return {};
}

// The forward's choice between recurrent and chunked does not bind the backward.
Status choose_kernel(BackwardCall& call) {
  const auto isa = static_cast<deltarule_isa>(call.context.isa);
  const bool by_reference = call.args.algorithm == DELTARULE_ALGORITHM_REFERENCE;
  call.plan.algorithm = by_reference ? DELTARULE_ALGORITHM_REFERENCE : DELTARULE_ALGORITHM_CHUNKED;
  if (call.context.device == DELTARULE_CUDA) {
    if (by_reference) {
      return {DELTARULE_UNSUPPORTED,
              "algorithm: expected a GPU algorithm, got the CPU's reference"};
    }
    DELTARULE_TRY(plan_on_gpu(call));
  } else if (by_reference) {
    call.plan.kernel = "reference";
  } else {
    DELTARULE_TRY(cpu::choose(call.problem, DELTARULE_ALGORITHM_CHUNKED, isa, call.cpu));
    call.plan.kernel = call.cpu.name;
  }
  return {};
}

Status prepare(const deltarule_args* args, const deltarule_gradients* gradients,
               const deltarule_context* context, BackwardCall& call) {
  DELTARULE_TRY(read_args(args, call.args));
  DELTARULE_TRY(read_struct("gradients", gradients, kFirstGradientsBytes, call.given));
  DELTARULE_TRY(read_context(context, call.context));
  DELTARULE_TRY(check_backward(call));
  return choose_kernel(call);
}

Status run(const BackwardCall& call) {
  DELTARULE_TRY(call.regions.check_not_null());
  const bool has_layer = call.problem.serving.has_layer();
  if (call.problem.value_heads == 0 && !has_layer) {
    return {};
  }
  if (call.context.device == DELTARULE_CUDA) {
    return run_on_gpu(call.problem, call.context, call.chip, call.workspace_bytes, call.regions,
                      [&](const Problem& watched, const auto& queue) {
                        return gpu::backward::launch_backward(
                            watched, call.gradients, call.layer_gradients, call.saved, queue);
                      });
  }
  const HostScreen screen(call.problem);
  DELTARULE_TRY(screen.check());
  const Problem& problem = screen.problem();
  if (has_layer) {
    DELTARULE_TRY(
        cpu::layer_backward(problem, call.gradients, call.layer_gradients, call.cpu, call.context));
  } else if (call.plan.algorithm == DELTARULE_ALGORITHM_REFERENCE) {
    DELTARULE_TRY(reference::backward(problem, call.gradients));
  } else {
    DELTARULE_TRY(cpu::backward(problem, call.gradients, call.cpu, call.context));
  }
  screen.fill_gradients(call.gradients, call.layer_gradients);
  return {};
}

}  // namespace
}  // namespace deltarule::detail

namespace detail = deltarule::detail;

deltarule_status deltarule_plan_backward(const deltarule_args* args,
                                         const deltarule_gradients* gradients,
                                         const deltarule_context* context, deltarule_plan* plan) {
  return detail::at_boundary([&] {
    detail::BackwardCall call;
    DELTARULE_TRY(detail::prepare(args, gradients, context, call));
    return detail::write_plan(call.plan, plan);
  });
}

deltarule_status deltarule_backward(const deltarule_args* args,
                                    const deltarule_gradients* gradients,
                                    const deltarule_context* context) {
  return detail::at_boundary([&] {
    detail::BackwardCall call;
    DELTARULE_TRY(detail::prepare(args, gradients, context, call));
    return detail::run(call);
  });
}
