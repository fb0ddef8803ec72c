// The backward entry points: check, plan, run.
#include "deltarule/backward.h"

#include <utility>

#include "api/boundary.hpp"
#include "api/checks.hpp"
#include "api/gpu_call.hpp"
#include "api/screen.hpp"
#include "cpu/backward.hpp"
#include "cuda/backward/launch.hpp"
#include "plan/backward.hpp"
#include "plan/forward.hpp"
#include "reference/backward.hpp"

namespace deltarule::detail {
namespace {

constexpr size_t kFirstGradientsBytes =
    offsetof(deltarule_gradients, initial_state) + sizeof(deltarule_tensor);

struct BackwardCall {
  deltarule_args args;
  deltarule_gradients given;
  deltarule_context context;
  Problem problem;
  Gradients gradients;
  Regions regions;
  deltarule_plan plan{};
  cpu::Choice cpu;
  Chip chip;
  size_t workspace_bytes = 0;
};

Status refuse_serving_features(const deltarule_args& args) {
  const std::pair<const char*, bool> features[] = {
      {"read_slots", present(args.read_slots)},
      {"write_slots", present(args.write_slots)},
      {"has_initial_state", present(args.has_initial_state)},
      {"token_states", present(args.token_states)},
      {"checkpoints", present(args.checkpoints)},
      {"state_limit", (args.flags & DELTARULE_HAS_STATE_LIMIT) != 0},
      {"drafts", args.drafts != nullptr},
      {"layer", args.layer != nullptr}};
  for (const auto& [name, used] : features) {
    if (used) {
      return {DELTARULE_UNSUPPORTED,
              std::string(name) + ": expected none, since it has no backward, got one"};
    }
  }
  return {};
}

// Checks the forward's inputs. Its results play no part, unless one has replaced an input.
Status check_forward_inputs(BackwardCall& call) {
  deltarule_args& args = call.args;
  DELTARULE_TRY(refuse_serving_features(args));
  if (present(args.initial_state) && present(args.final_state) &&
      args.initial_state.data != nullptr && args.initial_state.data == args.final_state.data) {
    return invalid("initial_state", "the values that the forward started from",
                   "a state that it updated in place");
  }
  args.final_state = {};
  DELTARULE_TRY(check_tokens(args, call.problem, call.regions));
  DELTARULE_TRY(check_faults(args, call.problem, call.regions));
  return check_states(args, call.problem, call.regions);
}

Status check_token_gradient(const char* name, const deltarule_tensor& gradient,
                            const deltarule_tensor& argument, Access access, BackwardCall& call,
                            TokenView& view) {
  DELTARULE_TRY(check_needs(name, true, "that argument", present(argument)));
  const TypeSet types = allowed_types(call.args, only(argument.dtype));
  const Axis batch{"B", argument.shape[0]};
  const Axis tokens{"T", argument.shape[1]};
  const Axis heads{"heads", argument.shape[2]};
  DELTARULE_TRY(argument.rank == 3
                    ? check_tensor(name, gradient, types, {batch, tokens, heads})
                    : check_rows(name, gradient, types,
                                 {batch, tokens, heads, {"channels", argument.shape[3]}}));
  view = token_view(gradient, call.problem.value_heads, call.args.head_mapping);
  call.regions.add(name, gradient, access);
  return {};
}

Status check_parameter_gradient(const char* name, const deltarule_tensor& gradient,
                                const deltarule_tensor& argument, BackwardCall& call,
                                ParameterView& view) {
  if (!present(gradient)) {
    return {};
  }
  DELTARULE_TRY(check_needs(name, true, "that argument", present(argument)));
  const TypeSet types = allowed_types(call.args, only(argument.dtype));
  const Axis heads{"g's heads", argument.shape[0]};
  DELTARULE_TRY(argument.rank == 1
                    ? check_tensor(name, gradient, types, {heads})
                    : check_rows(name, gradient, types, {heads, {"K", argument.shape[1]}}));
  view = parameter_view(gradient);
  call.regions.add(name, gradient, Access::kWrite);
  return {};
}

Status check_state_gradient(const char* name, const deltarule_tensor& gradient, Access access,
                            BackwardCall& call, StateView& view) {
  if (!present(gradient)) {
    return {};
  }
  DELTARULE_TRY(check_pool(name, gradient, allowed_types(call.args, kStateTypes),
                           {"N", call.problem.sequences}, call.problem));
  view = state_view(gradient, call.problem.state_layout);
  call.regions.add(name, gradient, access);
  return {};
}

Status check_gradients(BackwardCall& call) {
  const deltarule_args& args = call.args;
  const deltarule_gradients& given = call.given;
  Gradients& gradients = call.gradients;
  if (given.reserved != 0) {
    return invalid("gradients.reserved", "0", given.reserved);
  }
  const auto wanted = [&](const char* name, const deltarule_tensor& gradient,
                          const deltarule_tensor& argument, TokenView& view) {
    return present(gradient)
               ? check_token_gradient(name, gradient, argument, Access::kWrite, call, view)
               : Status{};
  };
  DELTARULE_TRY(
      check_token_gradient("gradients.out", given.out, args.v, Access::kRead, call, gradients.out));
  DELTARULE_TRY(wanted("gradients.q", given.q, args.q, gradients.q));
  DELTARULE_TRY(wanted("gradients.k", given.k, args.k, gradients.k));
  DELTARULE_TRY(wanted("gradients.v", given.v, args.v, gradients.v));
  DELTARULE_TRY(wanted("gradients.g", given.g, args.g, gradients.g));
  DELTARULE_TRY(wanted("gradients.beta", given.beta, args.beta, gradients.beta));
  DELTARULE_TRY(wanted("gradients.w", given.w, args.w, gradients.w));
  DELTARULE_TRY(
      check_parameter_gradient("gradients.a_log", given.a_log, args.a_log, call, gradients.a_log));
  DELTARULE_TRY(check_parameter_gradient("gradients.dt_bias", given.dt_bias, args.dt_bias, call,
                                         gradients.dt_bias));
  DELTARULE_TRY(check_state_gradient("gradients.final_state", given.final_state, Access::kRead,
                                     call, gradients.final_state));
  DELTARULE_TRY(check_state_gradient("gradients.initial_state", given.initial_state, Access::kWrite,
                                     call, gradients.initial_state));
  if (call.problem.value_heads == 0 && call.problem.qk_heads != 0) {
    return invalid("v", "at least one head where q has any", 0);
  }
  return call.regions.check_overlap();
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
    gpu::backward::Plan plan;
    DELTARULE_TRY(select_chip(call.context, call.chip));
    DELTARULE_TRY(
        gpu::backward::make_plan(call.problem, call.gradients, call.chip, isa, nullptr, plan));
    call.workspace_bytes =
        (call.problem.has_indices() ? screen_bytes(call.problem) : 0) + plan.workspace_bytes;
    call.plan.workspace_bytes = padded_workspace(call.workspace_bytes);
    call.plan.kernel = gpu::backward::kernel_name(plan);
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
  DELTARULE_TRY(check_forward_inputs(call));
  DELTARULE_TRY(check_gradients(call));
  return choose_kernel(call);
}

Status run(const BackwardCall& call) {
  DELTARULE_TRY(call.regions.check_not_null());
  if (call.problem.value_heads == 0) {
    return {};
  }
  if (call.context.device == DELTARULE_CUDA) {
    return run_on_gpu(call.problem, call.context, call.chip, call.workspace_bytes, call.regions,
                      [&](const Problem& watched, const auto& queue) {
                        return gpu::backward::launch_backward(
                            watched, call.gradients, static_cast<deltarule_isa>(call.context.isa),
                            queue);
                      });
  }
  const HostScreen screen(call.problem);
  DELTARULE_TRY(screen.check());
  DELTARULE_TRY(call.plan.algorithm == DELTARULE_ALGORITHM_REFERENCE
                    ? reference::backward(screen.problem(), call.gradients)
                    : cpu::backward(screen.problem(), call.gradients, call.cpu, call.context));
  screen.fill_gradients(call.gradients);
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
