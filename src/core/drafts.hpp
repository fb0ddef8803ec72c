// What a call does with one sequence's drafts and log, for every back end alike.
#pragma once

#include <cstdint>

#include "core/slot_uses.hpp"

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

// What a call does with one head's log and state.
struct LogStep {
  uint32_t replayed = 0;  // the entries to apply to the stored state, lowest first
  int32_t kept = 0;       // the entries that stay; the call's tokens go after them
  int32_t appended = 0;
  uint32_t faults = 0;
  bool stores_before = false;  // the state is written before the call's tokens,
  bool stores_after = false;   // or after them
};

// 0 if it is absent or out of any range.
DELTARULE_SHARED int32_t accepted_of(const Problem& problem, int64_t index) {
  const bool counts = problem.serving.accepted.present() && !problem.serving.resumes_token_state;
  const int64_t given = counts ? problem.serving.accepted.at(index) : 0;
  return static_cast<int32_t>(given < 1 || given > DELTARULE_MAX_DRAFTS ? 0 : given);
}

// Whether the log's entries were made for the other layout than the call's.
DELTARULE_SHARED bool has_other_layout(const Problem& problem, const LogHeader& header) {
  return (header.form & (problem.state_layout == DELTARULE_STATE_KV ? kLoggedVk : kLoggedKv)) != 0;
}

// The entries that are final once `accepted` is taken into account, and how many there are.
DELTARULE_SHARED int32_t find_final_entries(const Problem& problem, const LogHeader& header,
                                            int32_t accepted, LogStep& step) {
  const LogView& log = problem.serving.log;
  const int32_t committed = header.committed;
  const int32_t drafts = header.drafts;
  const bool misread =
      (has_other_layout(problem, header) && !log.follows_layout) ||
      ((header.form & kLoggedChannels) != 0 && log.takes_tokens() && !problem.g.per_channel);
  if (committed < 0 || drafts < 0 || drafts > log.capacity - committed || misread) {
    step.faults = kBadLog;
    return 0;
  }
  step.replayed = low_bits(committed);
  if (drafts == 0) {
    step.faults = accepted > 0 && accepted < header.prompt ? kAcceptsPartOfPrompt : 0U;
    return committed;
  }
  if (accepted < 1 || accepted > drafts) {
    step.faults = kBadAccepted;
    return 0;
  }
  const uint32_t lineage = header.lineage[accepted - 1] & low_bits(drafts);
  step.replayed |= lineage << committed;
  return committed + count_bits(lineage);
}

// Replays all that is final into the stored state.
DELTARULE_SHARED LogStep plan_flush(const Problem& problem, const LogHeader& header,
                                    int32_t accepted) {
  LogStep step;
  step.stores_before = find_final_entries(problem, header, accepted, step) > 0;
  return step;
}

// The header that a sequence starts from, or null.
DELTARULE_SHARED LogHeader* starting_header(const Problem& problem, const Sequence& sequence,
                                            int32_t head) {
  const StateRole role = problem.serving.resumes_token_state ? kTokens : kInitial;
  const LogView& log = problem.serving.log;
  return !sequence.skipped && sequence.read_slot >= 0 && log.covers(role)
             ? log.header(sequence.read_slot, head)
             : nullptr;
}

// All heads of a slot have the same header, so the screen looks at the first.
DELTARULE_SHARED uint32_t log_faults(const Problem& problem, const Sequence& sequence,
                                     int64_t index) {
  const LogHeader* header = starting_header(problem, sequence, 0);
  return header == nullptr ? 0 : plan_flush(problem, *header, accepted_of(problem, index)).faults;
}

// For a sequence that is not skipped. `header` is read only if the log takes the call's tokens.
DELTARULE_SHARED LogStep plan_log_step(const Problem& problem, const Sequence& sequence,
                                       const LogHeader* header, int32_t accepted) {
  const LogView& log = problem.serving.log;
  LogStep step;
  if (!log.takes_tokens()) {
    step.stores_after = sequence.write_slot >= 0;
    return step;
  }
  const bool fresh = sequence.read_slot < 0;
  const int32_t count = fresh ? 0 : find_final_entries(problem, *header, accepted, step);
  const auto length = static_cast<int32_t>(sequence.length);
  // Entries are never moved, so a path through a tree with gaps in it goes into the state.
  const bool must_store = fresh || step.replayed != low_bits(count);
  if (log.holds_drafts && length <= log.capacity) {
    step.stores_before = must_store || length > log.capacity - count;
  } else {
    step.stores_after = must_store || length >= log.capacity - count;
  }
  step.kept = step.stores_before || step.stores_after ? 0 : count;
  step.appended = step.stores_after ? 0 : length;
  return step;
}

// Empties a log whose slot the call brings up to date, after `final_tokens` that it did not log.
DELTARULE_SHARED void clear_log(const LogView& log, int64_t final_tokens, LogHeader& header) {
  const bool may_be_drafts = log.holds_drafts && final_tokens <= DELTARULE_MAX_DRAFTS;
  header.committed = header.drafts = 0;
  header.form = 0;
  header.prompt = may_be_drafts ? static_cast<int32_t>(final_tokens) : 0;
}

// For a sequence whose tokens the log does not take.
DELTARULE_SHARED void clear_written_logs(const Problem& problem, const Sequence& sequence,
                                         int64_t index, int32_t head) {
  const LogView& log = problem.serving.log;
  for (int32_t column = 0; column < problem.pools.columns; ++column) {
    const SlotUse use = slot_use(problem, sequence, index, column);
    if (use.slot >= 0 && use.writes && log.covers(use.role)) {
      clear_log(log, use.role == kFinal ? sequence.length : 0, *log.header(use.slot, head));
    }
  }
}

// Follows the writing of the appended entries and their lineages.
DELTARULE_SHARED void close_log_step(const Problem& problem, const LogStep& step, int64_t length,
                                     LogHeader& header) {
  const LogView& log = problem.serving.log;
  if (step.kept + step.appended == 0) {
    clear_log(log, length, header);
    return;
  }
  header.drafts = log.holds_drafts ? step.appended : 0;
  header.committed = step.kept + (log.holds_drafts ? 0 : step.appended);
  header.form = (problem.state_layout == DELTARULE_STATE_KV ? kLoggedKv : kLoggedVk) |
                (problem.g.per_channel ? kLoggedChannels : 0);
  header.prompt = 0;
}

}  // namespace deltarule::detail
