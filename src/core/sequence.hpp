// Where a sequence's tokens and states lie, once its index data has been screened.
#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace deltarule::detail {

struct Sequence {
  int64_t batch = 0;
  int64_t first_row = 0;
  int64_t length = 0;
  int64_t read_slot = -1;   // of starting_pool(); -1: start from zero
  int64_t write_slot = -1;  // -1: store no final state
  uint32_t faults = 0;      // Fault bits
  bool skipped = false;     // padding, faulty, idle or another kernel's: no state is touched
};

DELTARULE_SHARED SequenceEntry entry_of(const Sequence& sequence) {
  return {static_cast<int32_t>(sequence.first_row),
          sequence.skipped ? -1 : static_cast<int32_t>(sequence.length),
          static_cast<int32_t>(sequence.read_slot), static_cast<int32_t>(sequence.write_slot)};
}

// For a problem that is screened or has no indices. The screen has written the results of the
// sequences that it skips. An empty sequence still copies its state from read_slot to write_slot.
DELTARULE_SHARED Sequence resolve_sequence(const Problem& problem, int64_t index) {
  if (problem.screened == nullptr) {
    return {.batch = index,
            .length = problem.tokens,
            .read_slot = problem.initial_state.present() ? index : -1,
            .write_slot = problem.final_state.present() ? index : -1};
  }
  const SequenceEntry entry = problem.screened[index];
  if (entry.length <= problem.stepped_length) {
    return {.first_row = entry.first_row, .skipped = true};
  }
  return {.batch = problem.cu_seqlens.present() ? 0 : index,
          .first_row = entry.first_row,
          .length = entry.length,
          .read_slot = entry.read_slot,
          .write_slot = entry.write_slot};
}

DELTARULE_SHARED bool is_padding(const Problem& problem, int64_t slot) {
  return slot < 0 || slot == problem.padding_slot;
}

// The slot of checkpoint `index`, or -1 if that entry is unused.
DELTARULE_SHARED int64_t checkpoint_slot(const Problem& problem, int64_t sequence, int32_t index) {
  const int64_t slot = problem.checkpoint_slots.at(sequence, index);
  return is_padding(problem, slot) ? -1 : slot;
}

// The slot in token_states for the state after `token`, or -1 if none is stored. The state lies at
// token_states.offset(slot, head) + token * token_state_stride.
DELTARULE_SHARED int64_t token_slot(const Problem& problem, int64_t sequence, int64_t token) {
  if (!problem.token_slots.present()) {
    return sequence;
  }
  const int64_t slot = problem.token_slots.at(sequence, token);
  return is_padding(problem, slot) ? -1 : slot;
}

DELTARULE_SHARED const StateView& starting_pool(const Problem& problem) {
  return problem.serving.resumes_token_state ? problem.token_states : problem.initial_state;
}

// How many elements into its read slot a sequence's starting state lies.
DELTARULE_SHARED int64_t start_shift(const Problem& problem, int64_t index) {
  if (!problem.serving.resumes_token_state || problem.token_state_stride == 0) {
    return 0;
  }
  // A sequence that starts from zero may hold any count, and does not use this.
  return static_cast<int64_t>((static_cast<uint64_t>(problem.serving.accepted.at(index)) - 1) *
                              static_cast<uint64_t>(problem.token_state_stride));
}

}  // namespace deltarule::detail
