// Checks of deltarule_drafts.
#include <algorithm>
#include <string>
#include <utility>

#include "api/boundary.hpp"
#include "api/checks.hpp"

namespace deltarule::detail {
namespace {

Status refuse_with(const char* name, bool given, const char* other) {
  if (given) {
    return {DELTARULE_UNSUPPORTED, std::string(name) + ": not supported with " + other};
  }
  return {};
}

Status check_room(const char* name, const char* what, int64_t room, const Problem& problem) {
  if (!problem.cu_seqlens.present() && room < problem.tokens) {
    return invalid(name, std::string(what) + " of at least T=" + std::to_string(problem.tokens),
                   room);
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
  DELTARULE_TRY(check_pool("log_pool", *pool, kInputTypes, {"slots"}, problem));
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
  // check_drafts() refuses a tree with that algorithm, log or no log.
  return obstacle == nullptr || args.algorithm > DELTARULE_ALGORITHM_RECURRENT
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
    DELTARULE_TRY(read_layer(args.layer, copies.layer));
    DELTARULE_TRY(check_layer(copies.layer, problem, regions));
  }
  return refuse_layer_reference(args, problem);
}

Status refuse_layer_reference(const deltarule_args& args, const Problem& problem) {
  return refuse_with("algorithm",
                     problem.serving.has_layer() && args.algorithm == DELTARULE_ALGORITHM_REFERENCE,
                     "layer; expected auto, recurrent or chunked, got reference");
}

}  // namespace deltarule::detail
