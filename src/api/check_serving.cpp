// Checks of deltarule_drafts and deltarule_layer.
#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "api/boundary.hpp"
#include "api/checks.hpp"

namespace deltarule::detail {
namespace {

constexpr double kDefaultNormEpsilon = 1e-6;

Status refuse_with(const char* name, bool given, const char* other) {
  if (given) {
    return {DELTARULE_UNSUPPORTED, std::string(name) + ": not supported with " + other};
  }
  return {};
}

Status check_room(const char* name, const char* what, int64_t room, const Problem& problem) {
  if (!problem.cu_seqlens.present() && room < problem.tokens) {
    return invalid(name, std::string(what) + " of at least T=" + std::to_string(problem.tokens), room);
  }
  return {};
}

Status check_parents(const deltarule_tensor& parents, Problem& problem, Regions& regions) {
  constexpr const char* kName = "parents";
  DELTARULE_TRY(check_tensor(kName, parents, kIndexTypes, {{"N", problem.sequences}, {"D"}}));
  if (parents.shape[1] > DELTARULE_MAX_DRAFTS) {
    return invalid(kName, "D of at most " + std::to_string(DELTARULE_MAX_DRAFTS), parents.shape[1]);
  }
  problem.serving.parents = index_view(parents);
  regions.add(kName, parents, Access::kRead);
  return check_room(kName, "D", parents.shape[1], problem);
}

// What makes a call's tokens unfit for its log, or null.
const char* obstacle_to_logging(const deltarule_args& args, const Problem& problem) {
  const LogView& log = problem.serving.log;
  const std::pair<const char*, bool> obstacles[] = {
      {"states that are not updated in place", !log.covers(kInitial) || !log.covers(kFinal)},
      {"write_slots", problem.write_slots.present()},
      {"token_states", problem.token_states.present()},
      {"checkpoints", problem.checkpoints.present()},
      {"state_limit", problem.state_limit > 0},
      {"that algorithm", args.algorithm > DELTARULE_ALGORITHM_RECURRENT},
      {"more tokens than the log's capacity",
       !problem.cu_seqlens.present() && problem.tokens > log.capacity}};
  const auto* found = std::ranges::find(obstacles, true, &std::pair<const char*, bool>::second);
  return found == std::end(obstacles) ? nullptr : found->first;
}

Status check_logged(const deltarule_args& args, const deltarule_drafts& drafts, Problem& problem,
                    Regions& regions) {
  const deltarule_tensor* pool = &drafts.log_pool;
  for (const deltarule_tensor* state :
       {&args.initial_state, &args.final_state, &args.token_states, &args.checkpoints}) {
    pool = present(*pool) ? pool : state;
  }
  DELTARULE_TRY(check_needs("log", true, "a pool of states", present(*pool)));
  DELTARULE_TRY(check_pool("log_pool", *pool, kStateTypes, {"slots"}, problem));
  regions.add("log_pool", *pool, Access::kWritePool);
  DELTARULE_TRY(check_log(drafts.log, state_view(*pool, problem.state_layout), problem, regions));
  LogView& log = problem.serving.log;
  const char* obstacle = obstacle_to_logging(args, problem);
  log.holds_drafts = drafts.log_mode == DELTARULE_LOG_VERIFY;
  log.only_flushes = drafts.log_mode == DELTARULE_LOG_FLUSH || obstacle != nullptr;
  if (!present(drafts.parents) || drafts.log_mode == DELTARULE_LOG_FLUSH) {
    return {};
  }
  DELTARULE_TRY(refuse_with("parents", !log.holds_drafts, "the decode mode of log"));
  return obstacle == nullptr
             ? Status{}
             : invalid("log", "a call whose tree it can take", std::string("one with ") + obstacle);
}

Status check_drafts(const deltarule_args& args, const deltarule_drafts& drafts, Problem& problem,
                    Regions& regions) {
  Serving& serving = problem.serving;
  const bool has_log = present(drafts.log);
  DELTARULE_TRY(check_choice("log_mode", drafts.log_mode, DELTARULE_LOG_FLUSH));
  DELTARULE_TRY(check_needs("log_mode", drafts.log_mode != DELTARULE_LOG_VERIFY, "log", has_log));
  DELTARULE_TRY(check_needs("log_pool", present(drafts.log_pool), "log", has_log));
  if (present(drafts.parents)) {
    DELTARULE_TRY(check_parents(drafts.parents, problem, regions));
  }
  if (present(drafts.accepted)) {
    DELTARULE_TRY(
        check_tensor("accepted", drafts.accepted, kIndexTypes, {{"N", problem.sequences}}));
    DELTARULE_TRY(check_needs("accepted", true, "log or token_states",
                              has_log || problem.token_states.present()));
    serving.accepted = index_view(drafts.accepted);
    // With a log as well, `initial_state` says whose drafts the count is of.
    serving.resumes_token_state =
        problem.token_states.present() && !(has_log && problem.initial_state.present());
    regions.add("accepted", drafts.accepted, Access::kRead);
  }
  DELTARULE_TRY(refuse_with("initial_state",
                            serving.resumes_token_state && problem.initial_state.present(),
                            "accepted and token_states, which say where to start"));
  if (has_log) {
    DELTARULE_TRY(check_logged(args, drafts, problem, regions));
  }
  const bool verifies = serving.parents.present() || serving.resumes_token_state;
  DELTARULE_TRY(refuse_with("checkpoints", verifies && problem.checkpoints.present(), "drafts"));
  DELTARULE_TRY(refuse_with("state_limit", verifies && problem.state_limit > 0, "drafts"));
  return refuse_with("algorithm", verifies && args.algorithm > DELTARULE_ALGORITHM_RECURRENT,
                     "drafts; expected auto or recurrent");
}

// The axes of a checked tensor, from `channel_axis` on.
ChannelView channel_view(const deltarule_tensor& tensor, int channel_axis) {
  const bool has_columns = tensor.rank > channel_axis + 1;
  return {.data = tensor.data,
          .slot_stride = channel_axis > 0 ? stride_of(tensor, 0) : 0,
          .channel_stride = stride_of(tensor, channel_axis),
          .column_stride = has_columns ? stride_of(tensor, channel_axis + 1) : 0,
          .columns = has_columns ? static_cast<int32_t>(tensor.shape[channel_axis + 1]) : 1,
          .dtype = tensor.dtype};
}

Status check_columns(const char* name, const char* axis, int64_t columns, int64_t least) {
  if (columns < least || columns > DELTARULE_MAX_CONV_WIDTH) {
    return invalid(name,
                   axis + (" from " + std::to_string(least) + " to " +
                           std::to_string(DELTARULE_MAX_CONV_WIDTH)),
                   columns);
  }
  return {};
}

Status check_conv_state(const deltarule_tensor& state, Problem& problem, Regions& regions) {
  constexpr const char* kName = "conv_state";
  Convolution& convolution = problem.serving.convolution;
  DELTARULE_TRY(check_needs(kName, true, "initial_state or final_state",
                            problem.initial_state.present() || problem.final_state.present()));
  const Axis slots{"slots", std::max(problem.initial_state.slots, problem.final_state.slots)};
  DELTARULE_TRY(
      check_tensor(kName, state, kInputTypes, {slots, {"C", convolution.channels}, {"L"}}));
  DELTARULE_TRY(check_columns(kName, "L", state.shape[2], convolution.weight.columns - 1));
  // Each of these keeps a state from before the last token, whose inputs are not stored.
  DELTARULE_TRY(refuse_with("checkpoints", problem.checkpoints.present(), kName));
  DELTARULE_TRY(refuse_with("token_states", problem.token_states.present(), kName));
  const LogView& log = problem.serving.log;
  DELTARULE_TRY(
      refuse_with("log", log.takes_tokens() && log.holds_drafts, "conv_state in verify mode"));
  convolution.state = channel_view(state, 1);
  regions.add(kName, state, problem.final_state.present() ? Access::kWrite : Access::kRead);
  return {};
}

Status check_convolution(const deltarule_layer& layer, Problem& problem, Regions& regions) {
  constexpr const char* kName = "conv_weight";
  if (!present(layer.conv_weight)) {
    DELTARULE_TRY(check_needs("conv_bias", present(layer.conv_bias), kName, false));
    return check_needs("conv_state", present(layer.conv_state), kName, false);
  }
  const Axis channels{"C", int64_t{2} * problem.qk_heads * problem.key_dim +
                               int64_t{problem.value_heads} * problem.value_dim};
  if (channels.size > kMaxCount) {
    return invalid(kName, "C below 2^31", channels.size);
  }
  DELTARULE_TRY(check_tensor(kName, layer.conv_weight, kInputTypes, {channels, {"W"}}));
  DELTARULE_TRY(check_columns(kName, "W", layer.conv_weight.shape[1], 1));
  DELTARULE_TRY(refuse_with("parents", problem.serving.parents.present(), kName));
  Convolution& convolution = problem.serving.convolution;
  convolution.channels = static_cast<int32_t>(channels.size);
  convolution.weight = channel_view(layer.conv_weight, 0);
  regions.add(kName, layer.conv_weight, Access::kRead);
  if (present(layer.conv_bias)) {
    DELTARULE_TRY(check_tensor("conv_bias", layer.conv_bias, kInputTypes, {channels}));
    convolution.bias = channel_view(layer.conv_bias, 0);
    regions.add("conv_bias", layer.conv_bias, Access::kRead);
  }
  return present(layer.conv_state) ? check_conv_state(layer.conv_state, problem, regions)
                                   : Status{};
}

Status check_norm(const deltarule_layer& layer, Problem& problem, Regions& regions) {
  constexpr const char* kName = "norm_gate";
  DELTARULE_TRY(check_choice("norm_activation", layer.norm_activation, DELTARULE_NORM_SIGMOID));
  if (!present(layer.norm_gate)) {
    DELTARULE_TRY(check_needs("norm_activation", layer.norm_activation != 0, kName, false));
    DELTARULE_TRY(check_needs("norm_epsilon", layer.norm_epsilon != 0, kName, false));
    return check_needs("norm_weight", present(layer.norm_weight), kName, false);
  }
  const Axis values{"V", problem.value_dim};
  DELTARULE_TRY(check_rows(
      kName, layer.norm_gate, only(DELTARULE_F32) | only(problem.q.dtype),
      {{"B", problem.batch}, {"T", problem.tokens}, {"HV", problem.value_heads}, values}));
  if (layer.norm_epsilon < 0 || !std::isfinite(layer.norm_epsilon)) {
    return invalid("norm_epsilon", "a finite number, not negative",
                   std::to_string(layer.norm_epsilon));
  }
  GatedNorm& norm = problem.serving.norm;
  norm.gate = token_view(layer.norm_gate, problem.value_heads, DELTARULE_HEADS_GROUPED);
  norm.epsilon =
      static_cast<float>(layer.norm_epsilon == 0 ? kDefaultNormEpsilon : layer.norm_epsilon);
  norm.activation = static_cast<deltarule_norm_activation>(layer.norm_activation);
  regions.add(kName, layer.norm_gate, Access::kRead);
  if (present(layer.norm_weight)) {
    DELTARULE_TRY(check_rows("norm_weight", layer.norm_weight, kInputTypes, {values}));
    norm.weight = channel_view(layer.norm_weight, 0);
    regions.add("norm_weight", layer.norm_weight, Access::kRead);
  }
  return {};
}

}  // namespace

Status check_log(const deltarule_tensor& log, const StateView& pool, Problem& problem,
                 Regions& regions) {
  constexpr const char* kName = "log";
  DELTARULE_TRY(check_rows(kName, log, only(DELTARULE_F32),
                           {{"slots", pool.slots}, {"HV", problem.value_heads}, {"floats"}}));
  const int32_t entry_floats = log_entry_floats(problem.key_dim, problem.value_dim);
  const int64_t capacity = (log.shape[2] - kLogHeaderFloats) / entry_floats;
  if (capacity < 1 || capacity > DELTARULE_MAX_DRAFTS ||
      log.shape[2] != kLogHeaderFloats + capacity * entry_floats) {
    return invalid(kName, "a last axis from deltarule_log_floats() for this K and V", log.shape[2]);
  }
  LogView view{static_cast<float*>(log.data), stride_of(log, 0), stride_of(log, 1), entry_floats,
               static_cast<int32_t>(capacity)};
  const auto states = states_by_role(problem);
  for (int role = 0; role < kStateRoles; ++role) {
    if (states[role]->present() && states[role]->data == pool.data) {
      view.roles |= 1U << role;
      if (states[role]->slots > pool.slots) {
        return invalid(kName, "a row for each of the pool's slots", pool.slots);
      }
    }
  }
  if (reinterpret_cast<uintptr_t>(log.data) % alignof(LogHeader) != 0 ||
      (view.slot_stride | view.head_stride) % 4 != 0) {
    return invalid(kName, "rows aligned to 16 bytes", "an unaligned pointer or stride");
  }
  problem.serving.log = view;
  regions.add(kName, log, Access::kWrite);
  return {};
}

Status check_serving(const deltarule_args& args, ServingArgs& copies, Problem& problem,
                     Regions& regions) {
  if (args.drafts != nullptr) {
    DELTARULE_TRY(
        read_struct("drafts", args.drafts, offsetof(deltarule_drafts, log_pool), copies.drafts));
    DELTARULE_TRY(check_drafts(args, copies.drafts, problem, regions));
  }
  if (args.layer != nullptr) {
    DELTARULE_TRY(read_struct("layer", args.layer, sizeof(deltarule_layer), copies.layer));
    DELTARULE_TRY(check_convolution(copies.layer, problem, regions));
    DELTARULE_TRY(check_norm(copies.layer, problem, regions));
  }
  return refuse_with("algorithm",
                     problem.serving.has_layer() && args.algorithm == DELTARULE_ALGORITHM_REFERENCE,
                     "layer; expected auto, recurrent or chunked, got reference");
}

}  // namespace deltarule::detail
