// Checks of the states, and of the indices into their pools.
#include <algorithm>
#include <utility>

#include "api/checks.hpp"

namespace deltarule::detail {
namespace {

std::pair<Axis, Axis> matrix_axes(const Problem& problem) {
  const Axis keys{"K", problem.key_dim};
  const Axis values{"V", problem.value_dim};
  return problem.state_layout == DELTARULE_STATE_KV ? std::pair{keys, values}
                                                    : std::pair{values, keys};
}

// Without indices, a state has exactly one slot for each sequence.
Axis slot_axis(const Problem& problem, bool indexed) {
  return indexed ? Axis{"slots"} : Axis{"N", problem.sequences};
}

Status check_slot_count(const char* name, const deltarule_tensor& pool) {
  return pool.shape[0] > kMaxCount ? invalid(name, "fewer than 2^31 slots", pool.shape[0])
                                   : Status{};
}

Status check_indices(const char* name, const deltarule_tensor& tensor, TypeSet types,
                     std::initializer_list<Axis> axes, IndexView& view, Regions& regions) {
  DELTARULE_TRY(check_tensor(name, tensor, types, axes));
  if (tensor.rank == 2 && tensor.shape[1] > kMaxCount / 4 / std::max<int64_t>(tensor.shape[0], 1)) {
    return invalid(name, "fewer than 2^29 entries", "rows of " + std::to_string(tensor.shape[1]));
  }
  view = index_view(tensor);
  regions.add(name, tensor, Access::kRead);
  return {};
}

Status check_slots(const deltarule_args& args, Problem& problem, Regions& regions) {
  const Axis sequences{"N", problem.sequences};
  if (present(args.read_slots)) {
    DELTARULE_TRY(check_indices("read_slots", args.read_slots, kIndexTypes, {sequences},
                                problem.read_slots, regions));
  }
  if (present(args.write_slots)) {
    DELTARULE_TRY(check_indices("write_slots", args.write_slots, kIndexTypes, {sequences},
                                problem.write_slots, regions));
  }
  if (present(args.has_initial_state)) {
    DELTARULE_TRY(check_indices("has_initial_state", args.has_initial_state,
                                kIndexTypes | only(DELTARULE_U8), {sequences},
                                problem.has_initial_state, regions));
  }
  return {};
}

Status check_first_and_last(const deltarule_args& args, Problem& problem, Regions& regions) {
  const TypeSet types = allowed_types(args, kStateTypes);
  if (present(args.initial_state)) {
    DELTARULE_TRY(check_pool("initial_state", args.initial_state, types,
                             slot_axis(problem, present(args.read_slots)), problem));
    problem.initial_state = state_view(args.initial_state, problem.state_layout);
    regions.add("initial_state", args.initial_state, Access::kReadPool);
  }
  if (present(args.final_state)) {
    const bool indexed = present(args.read_slots) || present(args.write_slots);
    DELTARULE_TRY(
        check_pool("final_state", args.final_state, types, slot_axis(problem, indexed), problem));
    problem.final_state = state_view(args.final_state, problem.state_layout);
    regions.add("final_state", args.final_state, Access::kWritePool);
  }
  return {};
}

Status check_token_states(const deltarule_args& args, Problem& problem, Regions& regions) {
  const deltarule_tensor& states = args.token_states;
  const deltarule_tensor& slots = args.token_slots;
  if (!present(states)) {
    return check_needs("token_slots", present(slots), "token_states", false);
  }
  const TypeSet types = allowed_types(args, kStateTypes);
  const Axis sequences{"N", problem.sequences};
  const bool slot_per_token = present(slots) && slots.rank > 1;
  if (slot_per_token) {
    DELTARULE_TRY(check_indices("token_slots", slots, kIndexTypes, {sequences, {"D"}},
                                problem.token_slots, regions));
    DELTARULE_TRY(check_pool("token_states", states, types, {"slots"}, problem));
    problem.token_state_count = slots.shape[1];
  } else {
    if (present(slots)) {
      DELTARULE_TRY(check_indices("token_slots", slots, kIndexTypes, {sequences},
                                  problem.token_slots, regions));
    }
    const auto [rows, columns] = matrix_axes(problem);
    DELTARULE_TRY(check_rows(
        "token_states", states, types,
        {slot_axis(problem, present(slots)), {"D"}, {"HV", problem.value_heads}, rows, columns}));
    DELTARULE_TRY(check_slot_count("token_states", states));
    problem.token_state_count = states.shape[1];
    problem.token_state_stride = stride_of(states, 1);
  }
  if (!problem.cu_seqlens.present() && problem.token_state_count < problem.tokens) {
    return invalid(slot_per_token ? "token_slots" : "token_states",
                   "D of at least T=" + std::to_string(problem.tokens), problem.token_state_count);
  }
  problem.token_states = state_view(states, problem.state_layout);
  regions.add("token_states", states, slot_per_token ? Access::kWritePool : Access::kWrite);
  return {};
}

Status check_checkpoints(const deltarule_args& args, Problem& problem, Regions& regions) {
  if (!present(args.checkpoints) && !present(args.checkpoint_positions) &&
      !present(args.checkpoint_slots)) {
    return {};
  }
  const Axis sequences{"N", problem.sequences};
  DELTARULE_TRY(check_pool("checkpoints", args.checkpoints, allowed_types(args, kStateTypes),
                           {"slots"}, problem));
  DELTARULE_TRY(check_indices("checkpoint_positions", args.checkpoint_positions, kIndexTypes,
                              {sequences, {"C"}}, problem.checkpoint_positions, regions));
  DELTARULE_TRY(check_indices("checkpoint_slots", args.checkpoint_slots, kIndexTypes,
                              {sequences, {"C", problem.checkpoint_positions.columns}},
                              problem.checkpoint_slots, regions));
  problem.checkpoints = state_view(args.checkpoints, problem.state_layout);
  regions.add("checkpoints", args.checkpoints, Access::kWritePool);
  return {};
}

}  // namespace

Status check_pool(const char* name, const deltarule_tensor& tensor, TypeSet types, Axis slots,
                  const Problem& problem) {
  const auto [rows, columns] = matrix_axes(problem);
  DELTARULE_TRY(
      check_rows(name, tensor, types, {slots, {"HV", problem.value_heads}, rows, columns}));
  return check_slot_count(name, tensor);
}

Status check_states(const deltarule_args& args, Problem& problem, Regions& regions) {
  DELTARULE_TRY(check_slots(args, problem, regions));
  DELTARULE_TRY(check_first_and_last(args, problem, regions));
  DELTARULE_TRY(check_token_states(args, problem, regions));
  return check_checkpoints(args, problem, regions);
}

}  // namespace deltarule::detail
