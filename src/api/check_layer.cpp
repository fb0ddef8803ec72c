// Checks of deltarule_layer.
#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "api/boundary.hpp"
#include "api/checks.hpp"

namespace deltarule::detail {
namespace {

constexpr double kDefaultNormEpsilon = 1e-6;
constexpr const char* kHistories = "conv_state";

Status check_columns(const char* name, const char* axis, int64_t columns, int64_t least) {
  if (columns < least || columns > DELTARULE_MAX_CONV_WIDTH) {
    return invalid(name,
                   std::string(axis) + " from " + std::to_string(least) + " to " +
                       std::to_string(DELTARULE_MAX_CONV_WIDTH),
                   columns);
  }
  return {};
}

// How many histories each slot of conv_state holds.
struct Room {
  int64_t drafts = 1;
  bool only_chains = false;  // they overlap
};

// Histories that overlap leave `state` as the [slots, C, columns] that they cover together.
Status check_conv_state(deltarule_tensor& state, int64_t slot_count, Problem& problem, Room& room) {
  Convolution& convolution = problem.serving.convolution;
  const Axis slots{"slots", slot_count};
  const Axis channels{"C", convolution.channels};
  const int32_t least = convolution.weight.columns - 1;
  if (state.rank != 4) {
    DELTARULE_TRY(check_tensor(kHistories, state, kInputTypes, {slots, channels, {"L"}}));
    const bool wide = state.shape[2] > DELTARULE_MAX_CONV_WIDTH;
    DELTARULE_TRY(check_columns(kHistories, "L", wide ? least : state.shape[2], least));
    convolution.state = channel_view(state, 1);
    if (wide) {
      convolution.state.columns = least;
      convolution.state.draft_stride = convolution.state.column_stride;
      room = {state.shape[2] - least + 1, least > 1};
    }
    return {};
  }
  DELTARULE_TRY(check_tensor(kHistories, state, kInputTypes, {slots, {"D"}, channels, {"L"}}));
  DELTARULE_TRY(check_columns(kHistories, "L", state.shape[3], least));
  if (state.shape[1] < 1) {
    return invalid(kHistories, "D of at least 1", state.shape[1]);
  }
  convolution.state = channel_view(state, 2);
  room = {state.shape[1],
          state.shape[1] > 1 && state.shape[3] > 1 && state.stride[1] == state.stride[3]};
  if (room.only_chains) {
    state = {state.data,
             state.dtype,
             3,
             {state.shape[0], state.shape[2], state.shape[1] + state.shape[3] - 1},
             {state.stride[0], state.stride[2], state.stride[3]}};
  }
  return {};
}

Status check_room(const Room& room, int64_t drafts, const Problem& problem) {
  if (room.drafts < drafts) {
    return invalid(kHistories,
                   "a history for each of " + std::to_string(drafts) +
                       " drafts, as [slots, D, C, L] or in a last axis longer than " +
                       std::to_string(DELTARULE_MAX_CONV_WIDTH),
                   "room for " + std::to_string(room.drafts));
  }
  if (room.only_chains && problem.serving.parents.present()) {
    return invalid(kHistories, "[slots, D, C, L] without overlap for a tree",
                   "histories that share columns");
  }
  return {};
}

bool lies_in_pool(const StateView& view, const Problem& problem) {
  const auto same = [&](const StateView& pool) { return pool.present() && pool.data == view.data; };
  return same(problem.initial_state) || same(problem.final_state) ||
         (!problem.initial_state.present() && !problem.final_state.present());
}

// Histories in a tensor of their own. `drafts` is the size of its second axis, if it has one.
Status check_own_histories(const char* name, const deltarule_tensor& tensor, int64_t slot_count,
                           int64_t drafts, const Problem& problem, ChannelView& view,
                           Regions& regions) {
  const Convolution& convolution = problem.serving.convolution;
  const Axis slots{"slots", slot_count};
  const Axis channels{"C", convolution.channels};
  const Axis columns{"L", convolution.state.columns};
  DELTARULE_TRY(
      drafts == kAnySize
          ? check_tensor(name, tensor, kInputTypes, {slots, channels, columns})
          : check_tensor(name, tensor, kInputTypes, {slots, {"D", drafts}, channels, columns}));
  view = channel_view(tensor, tensor.rank - 2);
  regions.add(name, tensor, Access::kWrite);
  return {};
}

Status check_token_histories(const deltarule_tensor& own, const Room& room, Problem& problem,
                             Regions& regions) {
  constexpr const char* kName = "conv_token_states";
  Convolution& convolution = problem.serving.convolution;
  const bool slot_per_token = problem.token_slots.columns > 0;
  if (present(own)) {
    return check_own_histories(kName, own, problem.token_states.slots,
                               slot_per_token ? kAnySize : problem.token_state_count, problem,
                               convolution.token_states, regions);
  }
  convolution.token_states = convolution.state;
  convolution.drafts_share_slot = room.drafts > 1 || !slot_per_token;
  if (!lies_in_pool(problem.token_states, problem) ||
      (convolution.drafts_share_slot && problem.final_state.present())) {
    return invalid(kName, "a tensor for the histories of these token_states", "none");
  }
  return convolution.drafts_share_slot ? check_room(room, problem.token_state_count, problem)
                                       : Status{};
}

Status check_checkpoint_histories(const deltarule_tensor& own, Problem& problem, Regions& regions) {
  constexpr const char* kName = "conv_checkpoints";
  Convolution& convolution = problem.serving.convolution;
  if (present(own)) {
    return check_own_histories(kName, own, problem.checkpoints.slots, kAnySize, problem,
                               convolution.checkpoints, regions);
  }
  convolution.checkpoints = convolution.state;
  return lies_in_pool(problem.checkpoints, problem)
             ? Status{}
             : invalid(kName, "a tensor for the histories of checkpoints outside the pool", "none");
}

Status check_histories(deltarule_layer& layer, Problem& problem, Regions& regions) {
  const auto shares = [&](const StateView& view, const deltarule_tensor& own) {
    return view.present() && !present(own) && lies_in_pool(view, problem);
  };
  const bool holds_tokens = shares(problem.token_states, layer.conv_token_states);
  const bool holds_checkpoints = shares(problem.checkpoints, layer.conv_checkpoints);
  DELTARULE_TRY(check_needs(kHistories, true, "initial_state or final_state",
                            problem.initial_state.present() || problem.final_state.present() ||
                                holds_tokens || holds_checkpoints));
  const int64_t slots = std::max({problem.initial_state.slots, problem.final_state.slots,
                                  holds_tokens ? problem.token_states.slots : 0,
                                  holds_checkpoints ? problem.checkpoints.slots : 0});
  Room room;
  DELTARULE_TRY(check_conv_state(layer.conv_state, slots, problem, room));
  LogView& log = problem.serving.log;
  const bool written =
      problem.final_state.present() || holds_tokens || holds_checkpoints || log.present();
  regions.add(kHistories, layer.conv_state, written ? Access::kWrite : Access::kRead);
  log.histories = static_cast<int32_t>(std::min<int64_t>(room.drafts, DELTARULE_MAX_DRAFTS));
  if (log.takes_tokens() && log.holds_drafts) {
    DELTARULE_TRY(check_room(room, problem.cu_seqlens.present() ? 1 : problem.tokens, problem));
  }
  if (problem.token_states.present()) {
    DELTARULE_TRY(check_token_histories(layer.conv_token_states, room, problem, regions));
  }
  return problem.checkpoints.present()
             ? check_checkpoint_histories(layer.conv_checkpoints, problem, regions)
             : Status{};
}

Status check_weight(const deltarule_tensor& weight, int64_t channels, Convolution& convolution,
                    Regions& regions) {
  constexpr const char* kName = "conv_weight";
  DELTARULE_TRY(check_tensor(kName, weight, kInputTypes, {{"C", channels}, {"W"}}));
  if (weight.shape[0] > kMaxCount) {
    return invalid(kName, "C below 2^31", weight.shape[0]);
  }
  DELTARULE_TRY(check_columns(kName, "W", weight.shape[1], 1));
  convolution.channels = static_cast<int32_t>(weight.shape[0]);
  convolution.weight = channel_view(weight, 0);
  regions.add(kName, weight, Access::kRead);
  return {};
}

Status check_convolution(deltarule_layer& layer, Problem& problem, Regions& regions) {
  const bool has_histories = present(layer.conv_state);
  DELTARULE_TRY(check_needs("conv_token_states", present(layer.conv_token_states),
                            "conv_state and token_states",
                            has_histories && problem.token_states.present()));
  DELTARULE_TRY(check_needs("conv_checkpoints", present(layer.conv_checkpoints),
                            "conv_state and checkpoints",
                            has_histories && problem.checkpoints.present()));
  if (!present(layer.conv_weight)) {
    DELTARULE_TRY(check_needs("conv_bias", present(layer.conv_bias), "conv_weight", false));
    return check_needs(kHistories, has_histories, "conv_weight", false);
  }
  Convolution& convolution = problem.serving.convolution;
  DELTARULE_TRY(check_weight(layer.conv_weight,
                             int64_t{2} * problem.qk_heads * problem.key_dim +
                                 int64_t{problem.value_heads} * problem.value_dim,
                             convolution, regions));
  if (present(layer.conv_bias)) {
    DELTARULE_TRY(
        check_tensor("conv_bias", layer.conv_bias, kInputTypes, {{"C", convolution.channels}}));
    convolution.bias = channel_view(layer.conv_bias, 0);
    regions.add("conv_bias", layer.conv_bias, Access::kRead);
  }
  return has_histories ? check_histories(layer, problem, regions) : Status{};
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

Status read_layer(const deltarule_layer* given, deltarule_layer& layer) {
  return read_struct("layer", given, offsetof(deltarule_layer, conv_token_states), layer);
}

Status check_layer(deltarule_layer& layer, Problem& problem, Regions& regions) {
  DELTARULE_TRY(check_convolution(layer, problem, regions));
  return check_norm(layer, problem, regions);
}

Status check_trained_layer(deltarule_layer& layer, Problem& problem, Regions& regions) {
  // Here the history needs no state to go with it, and is only read.
  const deltarule_tensor history = std::exchange(layer.conv_state, {});
  DELTARULE_TRY(check_layer(layer, problem, regions));
  layer.conv_state = history;
  if (!present(history)) {
    return {};
  }
  Convolution& convolution = problem.serving.convolution;
  DELTARULE_TRY(check_needs(kHistories, true, "conv_weight", convolution.present()));
  DELTARULE_TRY(check_tensor(kHistories, history, kInputTypes,
                             {{"N", problem.sequences}, {"C", convolution.channels}, {"L"}}));
  DELTARULE_TRY(check_columns(kHistories, "L", history.shape[2], convolution.weight.columns - 1));
  convolution.state = channel_view(history, 1);
  regions.add(kHistories, layer.conv_state, Access::kRead);
  return {};
}

Status check_flushed_histories(const deltarule_tensor& weight, deltarule_tensor& state,
                               Problem& problem, Regions& regions) {
  DELTARULE_TRY(check_needs("conv_weight", present(weight), kHistories, present(state)));
  if (!present(state)) {
    return {};
  }
  DELTARULE_TRY(check_needs(kHistories, true, "conv_weight", present(weight)));
  DELTARULE_TRY(check_weight(weight, kAnySize, problem.serving.convolution, regions));
  Room room;
  DELTARULE_TRY(check_conv_state(state, problem.final_state.slots, problem, room));
  problem.serving.log.histories =
      static_cast<int32_t>(std::min<int64_t>(room.drafts, DELTARULE_MAX_DRAFTS));
  regions.add(kHistories, state, Access::kWrite);
  return {};
}

}  // namespace deltarule::detail
