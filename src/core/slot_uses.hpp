// The slots that a sequence reads and writes, numbered as the columns of one table, so that
// conflicts between sequences can be found whichever arguments name the slots.
#pragma once

#include <cstdint>

#include "core/indices.hpp"

namespace deltarule::detail {

struct SlotColumn {
  StateRole role;
  int32_t index;  // of the token or the checkpoint
};

// `column` is below problem.pools.columns.
DELTARULE_SHARED SlotColumn slot_column(const Problem& problem, int32_t column) {
  const Pools& pools = problem.pools;
  if (column < pools.first_token_column) {
    return {column < pools.first_final_column ? kInitial : kFinal, 0};
  }
  return column < pools.first_checkpoint_column
             ? SlotColumn{kTokens, column - pools.first_token_column}
             : SlotColumn{kCheckpoints, column - pools.first_checkpoint_column};
}

// The tensor that names a role's slots. If it is absent, sequence n takes slot n.
DELTARULE_SHARED const IndexView& slots_of(const Problem& problem, StateRole role) {
  if (role == kInitial || role == kFinal) {
    return role == kFinal && problem.write_slots.present() ? problem.write_slots
                                                           : problem.read_slots;
  }
  return role == kTokens ? problem.token_slots : problem.checkpoint_slots;
}

struct SlotUse {
  int64_t slot = -1;  // -1: none
  StateRole role = kInitial;
  bool writes = false;
};

// `sequence` is read_sequence(problem, index).
DELTARULE_SHARED SlotUse slot_use(const Problem& problem, const Sequence& sequence, int64_t index,
                                  int32_t column) {
  const auto [role, within] = slot_column(problem, column);
  if (sequence.skipped) {
    return {};
  }
  if (role == kInitial || role == kFinal) {
    return {role == kFinal ? sequence.write_slot : sequence.read_slot, role, role == kFinal};
  }
  if (role == kCheckpoints) {
    return {checkpoint_slot(problem, index, within), role, true};
  }
  const int64_t slot = token_slot(problem, index, within);
  const bool writes = within < sequence.length;
  const bool reads = problem.serving.resumes_token_state && slot == sequence.read_slot;
  return {writes || reads ? slot : -1, role, writes};
}

// For the uses of two different sequences.
DELTARULE_SHARED bool conflict(const Problem& problem, const SlotUse& one, const SlotUse& other) {
  return one.slot >= 0 && one.slot == other.slot && (one.writes || other.writes) &&
         problem.pools.id(one.role) == problem.pools.id(other.role);
}

}  // namespace deltarule::detail
