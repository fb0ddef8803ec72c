// Checks of a backward call.
#include <string>
#include <utility>

#include "api/backward.hpp"
#include "plan/backward_layer.hpp"

namespace deltarule::detail {
namespace {

Status check_forward_layer(BackwardCall& call, bool had_final_state) {
  const deltarule_layer& layer = call.serving.layer;
  DELTARULE_TRY(read_layer(call.args.layer, call.serving.layer));
  if (present(layer.conv_state) && present(call.args.initial_state) && had_final_state) {
    return invalid("conv_state", "the history that the forward started from, and no final_state",
                   "one that a call with final_state has overwritten");
  }
  DELTARULE_TRY(check_trained_layer(call.serving.layer, call.problem, call.regions));
  return refuse_layer_reference(call.args, call.problem);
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
  const bool had_final_state = present(std::exchange(args.final_state, {}));
  DELTARULE_TRY(check_tokens(args, call.problem, call.regions));
  DELTARULE_TRY(check_faults(args, call.problem, call.regions));
  DELTARULE_TRY(check_states(args, call.problem, call.regions));
  return args.layer == nullptr ? Status{} : check_forward_layer(call, had_final_state);
}

Status check_token_gradient(const char* name, const deltarule_tensor& gradient,
                            const deltarule_tensor& argument, Access access, BackwardCall& call,
                            TokenView& view) {
  if (access == Access::kWrite && !present(gradient)) {  // not wanted
    return {};
  }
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
  DELTARULE_TRY(check_pool(name, gradient, allowed_types(call.args, kInputTypes),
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
    return check_token_gradient(name, gradient, argument, Access::kWrite, call, view);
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
  return {};
}

// For an argument of shape [C], [C, W] or [N, C, L].
Status check_channel_gradient(const char* name, const deltarule_tensor& gradient,
                              const deltarule_tensor& argument, Access access, BackwardCall& call,
                              ChannelView& view) {
  if (!present(gradient)) {
    return {};
  }
  DELTARULE_TRY(check_needs(name, true, "that argument", present(argument)));
  const TypeSet types = access == Access::kRead ? kInputTypes : only(argument.dtype);
  const int64_t* shape = argument.shape;
  if (argument.rank == 1) {
    DELTARULE_TRY(check_tensor(name, gradient, types, {{"channels", shape[0]}}));
  } else if (argument.rank == 2) {
    DELTARULE_TRY(check_tensor(name, gradient, types, {{"C", shape[0]}, {"W", shape[1]}}));
  } else {
    DELTARULE_TRY(
        check_tensor(name, gradient, types, {{"N", shape[0]}, {"C", shape[1]}, {"L", shape[2]}}));
  }
  view = channel_view(gradient, argument.rank == 3 ? 1 : 0);
  call.regions.add(name, gradient, access);
  return {};
}

Status check_layer_gradients(BackwardCall& call) {
  const deltarule_layer& layer = call.serving.layer;
  const deltarule_gradients& given = call.given;
  LayerGradients& gradients = call.layer_gradients;
  const auto wanted = [&](const char* name, const deltarule_tensor& gradient,
                          const deltarule_tensor& argument, ChannelView& view) {
    return check_channel_gradient(name, gradient, argument, Access::kWrite, call, view);
  };
  DELTARULE_TRY(
      wanted("gradients.conv_weight", given.conv_weight, layer.conv_weight, gradients.conv_weight));
  DELTARULE_TRY(
      wanted("gradients.conv_bias", given.conv_bias, layer.conv_bias, gradients.conv_bias));
  DELTARULE_TRY(
      wanted("gradients.conv_state", given.conv_state, layer.conv_state, gradients.history));
  DELTARULE_TRY(
      wanted("gradients.norm_weight", given.norm_weight, layer.norm_weight, gradients.norm_weight));
  DELTARULE_TRY(check_channel_gradient("gradients.final_conv_state", given.final_conv_state,
                                       layer.conv_state, Access::kRead, call,
                                       gradients.final_history));
  return check_token_gradient("gradients.norm_gate", given.norm_gate, layer.norm_gate,
                              Access::kWrite, call, gradients.norm_gate);
}

}  // namespace

Status refuse_serving_features(const deltarule_args& args) {
  const std::pair<const char*, bool> features[] = {
      {"read_slots", present(args.read_slots)},
      {"write_slots", present(args.write_slots)},
      {"has_initial_state", present(args.has_initial_state)},
      {"token_states", present(args.token_states)},
      {"checkpoints", present(args.checkpoints)},
      {"state_limit", (args.flags & DELTARULE_HAS_STATE_LIMIT) != 0},
      {"single_decay", (args.flags & DELTARULE_SINGLE_DECAY) != 0},
      {"drafts", args.drafts != nullptr}};
  for (const auto& [name, used] : features) {
    if (used) {
      return {DELTARULE_UNSUPPORTED,
              std::string(name) + ": expected none, since it has no backward, got one"};
    }
  }
  return {};
}

Status check_saved(const char* name, const deltarule_tensor& saved, Access access,
                   const Problem& problem, Regions& regions) {
  DELTARULE_TRY(check_needs(name, true, "a convolution or a norm", problem.serving.has_layer()));
  DELTARULE_TRY(check_rows(name, saved, only(problem.q.dtype),
                           {{"elements", gpu::backward::saved_elements(problem)}}));
  regions.add(name, saved, access);
  return {};
}

Status check_backward(BackwardCall& call) {
  DELTARULE_TRY(check_forward_inputs(call));
  DELTARULE_TRY(check_gradients(call));
  DELTARULE_TRY(check_layer_gradients(call));
  if (const deltarule_tensor& saved = call.given.saved; present(saved)) {
    DELTARULE_TRY(check_saved("gradients.saved", saved, Access::kRead, call.problem, call.regions));
    call.saved = saved.data;
  }
  return call.regions.check_overlap();
}

}  // namespace deltarule::detail
