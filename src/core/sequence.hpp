// Reads and checks one sequence's index data. Every back end uses this, so all of them skip the
// same sequences and report the same faults.
#pragma once

#include <cstdint>

#include "core/problem.hpp"

namespace deltarule::detail {

struct Sequence {
  int64_t batch = 0;
  int64_t first_row = 0;
  int64_t length = 0;       // 0 if its bounds are faulty
  int64_t read_slot = -1;   // -1: start from zero
  int64_t write_slot = -1;  // -1: store no final state
  int32_t faults = 0;       // deltarule_fault bits
  bool skipped = false;     // padding or faulty: its rows are zeroed and no state is touched
};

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

DELTARULE_SHARED int32_t checkpoint_faults(const Problem& problem, int64_t sequence,
                                           int64_t length) {
  int32_t faults = 0;
  int64_t earlier = 0;
  for (int32_t index = 0; index < problem.checkpoint_slots.columns; ++index) {
    const int64_t slot = checkpoint_slot(problem, sequence, index);
    if (slot >= 0) {
      const int64_t position = problem.checkpoint_positions.at(sequence, index);
      faults |= slot >= problem.checkpoints.slots ? DELTARULE_FAULT_SLOT : 0;
      faults |= position <= earlier || position > length ? DELTARULE_FAULT_CHECKPOINT : 0;
      earlier = position;
    }
  }
  return faults;
}

DELTARULE_SHARED int32_t token_state_faults(const Problem& problem, int64_t sequence,
                                            int64_t length) {
  if (length > problem.token_state_count) {
    return DELTARULE_FAULT_DRAFTS;
  }
  for (int64_t token = 0; token < length; ++token) {
    if (token_slot(problem, sequence, token) >= problem.token_states.slots) {
      return DELTARULE_FAULT_SLOT;
    }
  }
  return 0;
}

DELTARULE_SHARED void resolve_rows(const Problem& problem, int64_t index, Sequence& sequence) {
  if (!problem.cu_seqlens.present()) {
    sequence.batch = index;
    sequence.length = problem.tokens;
    return;
  }
  const int64_t begin = problem.cu_seqlens.at(index);
  const int64_t end = problem.cu_seqlens.at(index + 1);
  if (begin < 0 || end < begin || end > problem.tokens) {
    sequence.faults |= DELTARULE_FAULT_CU_SEQLENS;
    return;
  }
  sequence.first_row = begin;
  sequence.length = end - begin;
}

DELTARULE_SHARED void resolve_slots(const Problem& problem, int64_t index, Sequence& sequence) {
  const bool reads_by_slot = problem.read_slots.present();
  const bool writes_by_slot = problem.write_slots.present();
  const int64_t read = reads_by_slot ? problem.read_slots.at(index) : index;
  const int64_t write = writes_by_slot ? problem.write_slots.at(index) : read;
  if ((reads_by_slot && is_padding(problem, read)) ||
      (writes_by_slot && is_padding(problem, write))) {
    sequence.skipped = true;
    return;
  }
  if (problem.initial_state.present() &&
      (!problem.has_initial_state.present() || problem.has_initial_state.at(index) != 0)) {
    sequence.read_slot = read;
    sequence.faults |= read >= problem.initial_state.slots ? DELTARULE_FAULT_SLOT : 0;
  }
  if (problem.final_state.present()) {
    sequence.write_slot = write;
    sequence.faults |= write >= problem.final_state.slots ? DELTARULE_FAULT_SLOT : 0;
  }
}

// An empty sequence that is not skipped still copies its state from read_slot to write_slot.
DELTARULE_SHARED Sequence resolve_sequence(const Problem& problem, int64_t index) {
  Sequence sequence;
  resolve_rows(problem, index, sequence);
  if (sequence.length <= problem.stepped_length) {
    return {.first_row = sequence.first_row, .skipped = true};
  }
  resolve_slots(problem, index, sequence);
  if (!sequence.skipped && problem.checkpoints.present()) {
    sequence.faults |= checkpoint_faults(problem, index, sequence.length);
  }
  if (!sequence.skipped && problem.token_states.present()) {
    sequence.faults |= token_state_faults(problem, index, sequence.length);
  }
  sequence.skipped = sequence.skipped || sequence.faults != 0;
  return sequence;
}

// A packed batch's rows [0, begin) and [end, tokens) belong to no sequence and must be zeroed.
struct CoveredRows {
  int64_t begin = 0;
  int64_t end = 0;
};

DELTARULE_SHARED CoveredRows covered_rows(const Problem& problem) {
  if (!problem.cu_seqlens.present()) {
    return {0, problem.tokens};
  }
  const int64_t first = problem.cu_seqlens.at(0);
  const int64_t last = problem.cu_seqlens.at(problem.sequences);
  return {first < 0 || first > problem.tokens ? 0 : first,
          last < 0 || last > problem.tokens ? problem.tokens : last};
}

}  // namespace deltarule::detail
