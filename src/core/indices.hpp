// Reads and checks one sequence's own index data. Every back end screens with this, so all of them
// skip the same sequences and report the same faults.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"

namespace deltarule::detail {

DELTARULE_SHARED bool starts_from_state(const Problem& problem, int64_t index) {
  return !problem.has_initial_state.present() || problem.has_initial_state.at(index) != 0;
}

// The token whose state a sequence resumes from, or -1 if `accepted` is out of range.
DELTARULE_SHARED int64_t resumed_token(const Problem& problem, int64_t index) {
  const int64_t accepted = problem.serving.accepted.at(index);
  return accepted < 1 || accepted > problem.token_state_count ? -1 : accepted - 1;
}

// Nothing else in such an entry counts.
DELTARULE_SHARED bool is_padding_entry(const Problem& problem, int64_t index) {
  if ((problem.read_slots.present() && is_padding(problem, problem.read_slots.at(index))) ||
      (problem.write_slots.present() && is_padding(problem, problem.write_slots.at(index)))) {
    return true;
  }
  if (!problem.serving.resumes_token_state || problem.token_state_count == 0 ||
      !starts_from_state(problem, index)) {
    return false;
  }
  const int64_t token = resumed_token(problem, index);
  return token_slot(problem, index, token < 0 ? 0 : token) < 0;
}

// The rows of the whole batch that an entry asks for: none if it is padding or faulty.
struct Claim {
  int32_t begin = 0;
  int32_t end = 0;
  bool faulty = false;
};

DELTARULE_SHARED Claim claim_of(const Problem& problem, int64_t index) {
  const bool packed = problem.cu_seqlens.present();
  const int64_t begin = packed ? problem.cu_seqlens.at(index) : index * problem.tokens;
  const int64_t end = packed ? problem.cu_seqlens.at(index + 1) : begin + problem.tokens;
  if (is_padding_entry(problem, index)) {
    return {};
  }
  if (packed && (begin < 0 || end < begin || end > problem.tokens)) {
    return {.faulty = true};
  }
  return begin == end ? Claim{} : Claim{static_cast<int32_t>(begin), static_cast<int32_t>(end)};
}

DELTARULE_SHARED void read_rows(const Problem& problem, int64_t index, Sequence& sequence) {
  if (!problem.cu_seqlens.present()) {
    sequence.batch = index;
    sequence.length = problem.tokens;
    return;
  }
  const int64_t begin = problem.cu_seqlens.at(index);
  const int64_t end = problem.cu_seqlens.at(index + 1);
  if (begin < 0 || end < begin || end > problem.tokens) {
    sequence.faults |= kBadOffsets;
    return;
  }
  sequence.first_row = begin;
  sequence.length = end - begin;
}

// Sets `skipped` for padding.
DELTARULE_SHARED void read_slots(const Problem& problem, int64_t index, Sequence& sequence) {
  const bool reads_by_slot = problem.read_slots.present();
  const bool writes_by_slot = problem.write_slots.present();
  const int64_t read = reads_by_slot ? problem.read_slots.at(index) : index;
  const int64_t write = writes_by_slot ? problem.write_slots.at(index) : read;
  if ((reads_by_slot && is_padding(problem, read)) ||
      (writes_by_slot && is_padding(problem, write))) {
    sequence.skipped = true;
    return;
  }
  if (problem.initial_state.present() && starts_from_state(problem, index)) {
    sequence.read_slot = read;
    sequence.faults |= read >= problem.initial_state.slots ? kBadReadSlot : 0U;
  }
  if (problem.final_state.present()) {
    sequence.write_slot = write;
    sequence.faults |= write >= problem.final_state.slots ? kBadWriteSlot : 0U;
  }
}

DELTARULE_SHARED uint32_t checkpoint_faults(const Problem& problem, int64_t sequence,
                                            int64_t length) {
  uint32_t faults = 0;
  int64_t earlier = 0;
  for (int32_t index = 0; index < problem.checkpoint_slots.columns; ++index) {
    const int64_t slot = checkpoint_slot(problem, sequence, index);
    if (slot >= 0) {
      const int64_t position = problem.checkpoint_positions.at(sequence, index);
      faults |= slot >= problem.checkpoints.slots ? kBadCheckpointSlot : 0U;
      faults |= position <= earlier || position > length ? kBadCheckpointPosition : 0U;
      earlier = position;
    }
  }
  return faults;
}

DELTARULE_SHARED uint32_t token_state_faults(const Problem& problem, int64_t sequence,
                                             int64_t length) {
  if (length > problem.token_state_count) {
    return kTooManyTokenStates;
  }
  for (int64_t token = 0; token < length; ++token) {
    if (token_slot(problem, sequence, token) >= problem.token_states.slots) {
      return kBadTokenSlot;
    }
  }
  return 0;
}

// The most tokens that the call's tree, and the log that takes it, have room for.
DELTARULE_SHARED int32_t tree_limit(const Problem& problem) {
  const Serving& serving = problem.serving;
  return serving.log.takes_tokens() && serving.log.capacity < serving.parents.columns
             ? serving.log.capacity
             : serving.parents.columns;
}

DELTARULE_SHARED uint32_t tree_faults(const Problem& problem, int64_t sequence, int64_t length) {
  if (length > tree_limit(problem)) {
    return kTreeTooLarge;
  }
  for (int64_t token = 1; token < length; ++token) {
    const int64_t parent = problem.serving.parents.at(sequence, token);
    if (parent < -1 || parent >= token) {
      return kBadParent;
    }
  }
  return 0;
}

// Padding has no faults, and in a packed batch no rows.
DELTARULE_SHARED Sequence padding_sequence(const Problem& problem, int64_t index) {
  return problem.cu_seqlens.present()
             ? Sequence{.skipped = true}
             : Sequence{.batch = index, .length = problem.tokens, .skipped = true};
}

// For a call without checkpoints, token states or a tree.
DELTARULE_SHARED Sequence read_plain_sequence(const Problem& problem, int64_t index) {
  Sequence sequence;
  read_rows(problem, index, sequence);
  read_slots(problem, index, sequence);
  if (sequence.skipped) {
    return padding_sequence(problem, index);
  }
  // An empty sequence that would copy its state onto itself is idle, and conflicts with nobody.
  const bool idle = sequence.length == 0 && problem.pools.in_place &&
                    sequence.read_slot == sequence.write_slot && !problem.serving.log.present();
  sequence.skipped = idle || sequence.faults != 0;
  return sequence;
}

// Finds every fault but those that depend on other sequences, or on a log's contents.
DELTARULE_SHARED Sequence read_sequence(const Problem& problem, int64_t index) {
  Sequence sequence = read_plain_sequence(problem, index);
  if (!problem.checkpoints.present() && !problem.token_states.present() &&
      !problem.serving.parents.present()) {
    return sequence;
  }
  if (is_padding_entry(problem, index)) {
    return padding_sequence(problem, index);
  }
  if (problem.serving.resumes_token_state && starts_from_state(problem, index)) {
    const int64_t token = resumed_token(problem, index);
    sequence.read_slot = token < 0 ? -1 : token_slot(problem, index, token);
    sequence.faults |= token < 0 ? kBadAccepted : 0U;
    sequence.faults |= sequence.read_slot >= problem.token_states.slots ? kBadTokenSlot : 0U;
  }
  if ((sequence.faults & kBadOffsets) == 0) {
    sequence.faults |= checkpoint_faults(problem, index, sequence.length);
  }
  if (problem.token_states.present()) {
    sequence.faults |= token_state_faults(problem, index, sequence.length);
  }
  if (problem.serving.parents.present()) {
    sequence.faults |= tree_faults(problem, index, sequence.length);
  }
  sequence.skipped = sequence.skipped || sequence.faults != 0;
  return sequence;
}

// Adds faults that the screen has found beyond read_sequence().
DELTARULE_SHARED void add_faults(Sequence& sequence, uint32_t faults) {
  sequence.faults |= faults;
  sequence.skipped = sequence.skipped || faults != 0;
  sequence.length = (faults & kOverlappingRows) != 0 ? 0 : sequence.length;
}

}  // namespace deltarule::detail
