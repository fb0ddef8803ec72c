// The log's entry points. A flush is the first stage of a call that has no tokens.
#include <algorithm>
#include <string>

#include "api/boundary.hpp"
#include "api/checks.hpp"
#include "api/gpu_call.hpp"
#include "api/screen.hpp"
#include "cpu/backend.hpp"
#include "cpu/serving/backend.hpp"
#include "cuda/decode/backend.hpp"

namespace deltarule::detail {
namespace {

bool is_head_dim(int64_t size) { return size >= 1 && size <= DELTARULE_MAX_HEAD_DIM; }

Status check_flushed_pool(const deltarule_flush_args& args, Problem& problem, Regions& regions) {
  DELTARULE_TRY(check_choice("state_layout", args.state_layout, DELTARULE_STATE_VK));
  problem.state_layout = static_cast<deltarule_state_layout>(args.state_layout);
  const bool keys_first = problem.state_layout == DELTARULE_STATE_KV;
  const deltarule_tensor& state = args.state;
  DELTARULE_TRY(
      check_rows("state", state, kInputTypes,
                 {{"slots"}, {"HV"}, {keys_first ? "K" : "V"}, {keys_first ? "V" : "K"}}));
  for (const int64_t size : {state.shape[2], state.shape[3]}) {
    if (!is_head_dim(size)) {
      return invalid("state", "K and V from 1 to " + std::to_string(DELTARULE_MAX_HEAD_DIM), size);
    }
  }
  if (const int64_t most = std::max(state.shape[0], state.shape[1]); most > kMaxCount) {
    return invalid("state", "slots and HV below 2^31", most);
  }
  problem.qk_heads = problem.value_heads = static_cast<int32_t>(state.shape[1]);
  problem.key_dim = static_cast<int32_t>(state.shape[keys_first ? 2 : 3]);
  problem.value_dim = static_cast<int32_t>(state.shape[keys_first ? 3 : 2]);
  problem.initial_state = problem.final_state = state_view(state, problem.state_layout);
  regions.add("state", state, Access::kWrite);
  DELTARULE_TRY(check_log(args.log, problem.final_state, problem, regions));
  problem.serving.log.only_flushes = true;
  problem.serving.log.follows_layout = problem.key_dim == problem.value_dim;
  return {};
}

Status check_flushed_slots(const deltarule_flush_args& args, Problem& problem, Regions& regions) {
  if ((args.flags & ~uint32_t{DELTARULE_HAS_PADDING_SLOT}) != 0) {
    return invalid("flags", "0 or DELTARULE_HAS_PADDING_SLOT", args.flags);
  }
  DELTARULE_TRY(check_needs("padding_slot", args.padding_slot > 0, "DELTARULE_HAS_PADDING_SLOT",
                            args.flags != 0));
  if (args.reserved != 0) {
    return invalid("reserved", "0", args.reserved);
  }
  problem.padding_slot = args.flags != 0 ? args.padding_slot : -1;
  problem.sequences = problem.final_state.slots;
  if (present(args.slots)) {
    DELTARULE_TRY(check_tensor("slots", args.slots, kIndexTypes, {{"N"}}));
    problem.sequences = args.slots.shape[0];
    problem.read_slots = index_view(args.slots);
    regions.add("slots", args.slots, Access::kRead);
  }
  DELTARULE_TRY(check_sequences("slots", problem.sequences));
  if (problem.sequences * problem.value_heads > kMaxCount) {
    return invalid("slots", "N x HV below 2^31", problem.sequences);
  }
  problem.batch = problem.sequences;
  if (present(args.accepted)) {
    DELTARULE_TRY(check_tensor("accepted", args.accepted, kIndexTypes, {{"N", problem.sequences}}));
    problem.serving.accepted = index_view(args.accepted);
    regions.add("accepted", args.accepted, Access::kRead);
  }
  if (present(args.faults)) {
    DELTARULE_TRY(check_tensor("faults", args.faults, only(DELTARULE_I32), {{"words", 1}}));
    problem.faults = static_cast<int32_t*>(args.faults.data);
    regions.add("faults", args.faults, Access::kWrite);
  }
  return {};
}

// Stays where it was checked: `regions` points into `args`.
struct FlushCall {
  deltarule_flush_args args;
  Problem problem;
  Regions regions;

  Status check(const deltarule_flush_args* given) {
    DELTARULE_TRY(read_struct("args", given, offsetof(deltarule_flush_args, conv_weight), args));
    DELTARULE_TRY(check_flushed_pool(args, problem, regions));
    DELTARULE_TRY(check_flushed_slots(args, problem, regions));
    DELTARULE_TRY(check_flushed_histories(args.conv_weight, args.conv_state, problem, regions));
    DELTARULE_TRY(check_rounding_seed(args.rounding_seed, problem, regions));
    DELTARULE_TRY(regions.check_overlap());
    relate_pools(problem);
    return {};
  }

  Status run(const deltarule_context& context) const {
    if (context.device == DELTARULE_CUDA) {
      Chip chip;
      DELTARULE_TRY(select_chip(context, chip));
      return run_on_gpu(
          problem, context, chip, 0, regions,
          [](const Problem& watched, const auto& queue) { return launch_flush(watched, queue); });
    }
    cpu::Choice choice;
    DELTARULE_TRY(cpu::choose(problem, DELTARULE_ALGORITHM_AUTO,
                              static_cast<deltarule_isa>(context.isa), choice));
    const HostScreen screen(problem, /*reads_log=*/problem.value_heads > 0);
    DELTARULE_TRY(screen.check());
    cpu::flush_log(screen.problem(), choice.isa, context);
    screen.fill_results();
    return {};
  }
};

}  // namespace
}  // namespace deltarule::detail

namespace detail = deltarule::detail;

int64_t deltarule_log_floats(int32_t key_dim, int32_t value_dim, int32_t capacity) {
  if (!detail::is_head_dim(key_dim) || !detail::is_head_dim(value_dim) || capacity < 1 ||
      capacity > DELTARULE_MAX_DRAFTS) {
    return 0;
  }
  return detail::kLogHeaderFloats +
         int64_t{capacity} * detail::log_entry_floats(key_dim, value_dim);
}

deltarule_status deltarule_flush_log(const deltarule_flush_args* args,
                                     const deltarule_context* context) {
  return detail::at_boundary([&] {
    detail::FlushCall call;
    deltarule_context copy;
    DELTARULE_TRY(call.check(args));
    DELTARULE_TRY(call.regions.check_not_null());
    DELTARULE_TRY(detail::read_context(context, copy));
    return call.run(copy);
  });
}

deltarule_status deltarule_check_flush_indices(const deltarule_flush_args* args) {
  return detail::at_boundary([&] {
    detail::FlushCall call;
    DELTARULE_TRY(call.check(args));
    DELTARULE_TRY(call.regions.check_not_null(/*only_indices=*/true));
    return detail::HostScreen(call.problem, /*reads_log=*/false).check();
  });
}
