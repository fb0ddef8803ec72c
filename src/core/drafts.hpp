// Reads and checks one sequence's drafts and log, for every back end alike.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"

namespace deltarule::detail {

DELTARULE_SHARED constexpr uint32_t low_bits(int32_t count) {
  return static_cast<uint32_t>((uint64_t{1} << count) - 1);
}

DELTARULE_SHARED int32_t count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// The longest sequence that the call's log and tree have room for.
DELTARULE_SHARED int64_t draft_limit(const Problem& problem) {
  const Serving& serving = problem.serving;
  int64_t limit = serving.log.present() ? serving.log.capacity : INT64_MAX;
  if (serving.parents.present() && serving.parents.columns < limit) {
    limit = serving.parents.columns;
  }
  return limit;
}

// The bits of `token` and of its ancestors.
DELTARULE_SHARED uint32_t lineage_of(const Problem& problem, int64_t sequence, int32_t token) {
  if (!problem.serving.parents.present()) {
    return low_bits(token + 1);
  }
  uint32_t lineage = 0;
  for (int64_t node = token; node >= 0;
       node = node == 0 ? -1 : problem.serving.parents.at(sequence, node)) {
    lineage |= uint32_t{1} << node;
  }
  return lineage;
}

DELTARULE_SHARED int32_t draft_faults(const Problem& problem, int64_t sequence, int64_t length) {
  if (length > draft_limit(problem)) {
    return DELTARULE_FAULT_DRAFTS;
  }
  for (int64_t token = 1; problem.serving.parents.present() && token < length; ++token) {
    const int64_t parent = problem.serving.parents.at(sequence, token);
    if (parent < -1 || parent >= token) {
      return DELTARULE_FAULT_DRAFTS;
    }
  }
  return 0;
}

// A sequence whose read_slot is a slot of starting_pool(), `start_shift` elements on.
struct DraftSequence : Sequence {
  int64_t start_shift = 0;
};

DELTARULE_SHARED const StateView& starting_pool(const Problem& problem) {
  return problem.serving.resumes_token_state() ? problem.token_states : problem.initial_state;
}

DELTARULE_SHARED void resume_token_state(const Problem& problem, int64_t index,
                                         DraftSequence& sequence) {
  if (problem.has_initial_state.present() && problem.has_initial_state.at(index) == 0) {
    return;
  }
  const int64_t accepted = problem.serving.accepted.at(index);
  if (accepted < 1 || accepted > problem.token_state_count) {
    sequence.faults |= DELTARULE_FAULT_ACCEPTED;
    return;
  }
  sequence.read_slot = token_slot(problem, index, accepted - 1);
  sequence.start_shift = (accepted - 1) * problem.token_state_stride;
  sequence.skipped = sequence.read_slot < 0;
  sequence.faults |= sequence.read_slot >= problem.token_states.slots ? DELTARULE_FAULT_SLOT : 0;
}

DELTARULE_SHARED DraftSequence resolve_drafts(const Problem& problem, int64_t index) {
  DraftSequence sequence{resolve_sequence(problem, index)};
  if (sequence.skipped || !problem.has_serving) {
    return sequence;
  }
  sequence.faults = draft_faults(problem, index, sequence.length);
  if (problem.serving.resumes_token_state()) {
    resume_token_state(problem, index, sequence);
  }
  sequence.skipped = sequence.skipped || sequence.faults != 0;
  return sequence;
}

// As resolve_drafts, for a call with a log and no tree, without the tests that those rule out.
DELTARULE_SHARED DraftSequence resolve_logged_chain(const Problem& problem, int64_t index) {
  DraftSequence sequence;
  resolve_rows(problem, index, sequence);
  resolve_slots(problem, index, sequence);
  if (!sequence.skipped && sequence.faults == 0 && sequence.length > problem.serving.log.capacity) {
    sequence.faults = DELTARULE_FAULT_DRAFTS;
  }
  sequence.skipped = sequence.skipped || sequence.faults != 0;
  return sequence;
}

// What a call does with one head's log and state.
struct LogStep {
  uint32_t replayed = 0;  // the entries to apply to the stored state, lowest first
  int32_t kept = 0;       // the entries that stay; the call's tokens go after them
  int32_t appended = 0;
  int32_t faults = 0;
  bool stores_before = false;  // the state is written before the call's tokens,
  bool stores_after = false;   // or after them
};

// 0 if it is absent or out of any range.
DELTARULE_SHARED int32_t accepted_of(const Problem& problem, int64_t index) {
  const int64_t given = problem.serving.accepted.present() ? problem.serving.accepted.at(index) : 0;
  return static_cast<int32_t>(given < 1 || given > DELTARULE_MAX_DRAFTS ? 0 : given);
}

// The entries that are final once `accepted` is taken into account, and how many there are.
DELTARULE_SHARED int32_t find_final_entries(const LogView& log, const LogHeader& header,
                                            int32_t accepted, LogStep& step) {
  const int32_t committed = header.committed;
  const int32_t drafts = header.drafts;
  if (committed < 0 || drafts < 0 || drafts > log.capacity - committed) {
    step.faults = DELTARULE_FAULT_DRAFTS;
    return 0;
  }
  step.replayed = low_bits(committed);
  if (drafts == 0) {
    return committed;
  }
  if (accepted < 1 || accepted > drafts) {
    step.faults = DELTARULE_FAULT_ACCEPTED;
    return 0;
  }
  const uint32_t lineage = header.lineage[accepted - 1] & low_bits(drafts);
  step.replayed |= lineage << committed;
  return committed + count_bits(lineage);
}

// `sequence` is not skipped. `header` is read only if there is a log.
DELTARULE_SHARED LogStep plan_log_step(const Problem& problem, const Sequence& sequence,
                                       const LogHeader* header, int32_t accepted) {
  const LogView& log = problem.serving.log;
  LogStep step;
  if (!log.present()) {
    step.stores_after = sequence.write_slot >= 0;
    return step;
  }
  const bool fresh = sequence.read_slot < 0;
  const int32_t count = fresh ? 0 : find_final_entries(log, *header, accepted, step);
  const auto length = static_cast<int32_t>(sequence.length);
  // Entries are never moved, so a path through a tree with gaps in it goes into the state.
  const bool must_store = fresh || step.replayed != low_bits(count);
  if (log.use == LogUse::kVerify) {
    step.stores_before = must_store || count + length > log.capacity;
  } else {
    step.stores_after =
        must_store || count + length >= (log.use == LogUse::kFlush ? 1 : log.capacity);
  }
  step.kept = step.stores_before || step.stores_after ? 0 : count;
  step.appended = step.stores_after ? 0 : length;
  return step;
}

// Follows the writing of the appended entries and their lineages.
DELTARULE_SHARED void close_log_step(const LogView& log, const LogStep& step, LogHeader& header) {
  header.drafts = log.use == LogUse::kVerify ? step.appended : 0;
  header.committed = step.kept + (log.use == LogUse::kVerify ? 0 : step.appended);
}

// As resolve_drafts, and skipped too if its log is faulty.
DELTARULE_SHARED Sequence resolve_with_log(const Problem& problem, int64_t index) {
  DraftSequence sequence = resolve_drafts(problem, index);
  if (!sequence.skipped) {
    sequence.faults =
        plan_log_step(problem, sequence, problem.serving.log.header(sequence.write_slot, 0),
                      accepted_of(problem, index))
            .faults;
    sequence.skipped = sequence.faults != 0;
  }
  return sequence;
}

}  // namespace deltarule::detail
