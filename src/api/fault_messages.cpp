#include "api/fault_messages.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <string>

#include "api/tensor_checks.hpp"
#include "core/slot_uses.hpp"

namespace deltarule::detail {
namespace {

struct Rule {
  const char* argument;
  const char* expected;
};

// In the order of Fault's bits.
constexpr std::array<Rule, std::bit_width(uint32_t{kHistoryLeftBehind})> kRules = {{
    {"cu_seqlens", "offsets that rise from 0 to at most the number of tokens"},
    {"cu_seqlens", "rows after those of the earlier sequences"},
    {"read_slots", "a slot of initial_state"},
    {"write_slots", "a slot of final_state"},
    {"token_slots", "slots of token_states"},
    {"checkpoint_slots", "slots of checkpoints"},
    {"slots", "no slot that one sequence writes and another uses"},
    {"checkpoint_positions", "positions that rise from 1 to at most the sequence's length"},
    {"token_states", "room for a state after each token"},
    {"parents", "room for each token, in the log too"},
    {"parents", "-1 or an earlier token for each draft"},
    {"accepted",
     "a count from 1 to the number of the last call's drafts (tokens that are final go with "
     "log_mode decode)"},
    {"accepted",
     "all of the last call's tokens, which its log could not take as drafts (a prompt goes with "
     "log_mode decode)"},
    {"log", "zeros, or what calls with this state_layout and kind of g have written"},
    {"conv_state", "room for a history after each draft"},
    {"conv_state", "the one that holds the histories of the log's drafts"},
}};

std::string entry_text(const IndexView& view, int64_t sequence) {
  constexpr int32_t kMostShown = 16;
  if (!view.present()) {
    return "none";
  }
  if (view.columns == 0) {
    return std::to_string(view.at(sequence));
  }
  std::string text = "[";
  for (int32_t column = 0; column < std::min(view.columns, kMostShown); ++column) {
    text.append(column == 0 ? "" : ", ").append(std::to_string(view.at(sequence, column)));
  }
  return text + (view.columns > kMostShown ? ", ...]" : "]");
}

const char* slots_name(const Problem& problem, StateRole role) {
  if (role == kInitial || role == kFinal) {
    const bool flush = !problem.out.present();
    const char* read = flush ? "slots" : "read_slots";
    return role == kFinal && problem.write_slots.present() ? "write_slots" : read;
  }
  return role == kTokens ? "token_slots" : "checkpoint_slots";
}

Status describe_slot(const Problem& problem, int64_t sequence, StateRole role,
                     const StateView& pool) {
  return invalid(slots_name(problem, role),
                 "slots below the pool's " + std::to_string(pool.slots) + " in entry " +
                     std::to_string(sequence),
                 entry_text(slots_of(problem, role), sequence));
}

Status describe_conflict(const Problem& problem, int64_t index, const Rule& rule) {
  const Sequence own = read_sequence(problem, index);
  for (int64_t other = index + 1; other < problem.sequences; ++other) {
    const Sequence theirs = read_sequence(problem, other);
    for (int32_t column = 0; column < problem.pools.columns; ++column) {
      const SlotUse use = slot_use(problem, own, index, column);
      for (int32_t other_column = 0; use.slot >= 0 && other_column < problem.pools.columns;
           ++other_column) {
        const SlotUse other_use = slot_use(problem, theirs, other, other_column);
        if (conflict(problem, use, other_use)) {
          return invalid(slots_name(problem, use.role), rule.expected,
                         "slot " + std::to_string(use.slot) + " in entry " + std::to_string(index) +
                             ", and in entry " + std::to_string(other) + " of " +
                             slots_name(problem, other_use.role));
        }
      }
    }
  }
  return invalid(rule.argument, rule.expected, "one in entry " + std::to_string(index));
}

std::string found_text(const Problem& problem, int64_t sequence, Fault fault) {
  std::string tokens = std::to_string(read_sequence(problem, sequence).length) + " tokens";
  switch (fault) {
    case kBadOffsets:
    case kOverlappingRows:
      return entry_text(problem.cu_seqlens, sequence) + " to " +
             entry_text(problem.cu_seqlens, sequence + 1) + " with " +
             std::to_string(problem.tokens) + " tokens";
    case kBadCheckpointPosition:
      return entry_text(problem.checkpoint_positions, sequence) + " with " + tokens;
    case kBadParent:
      return entry_text(problem.serving.parents, sequence);
    case kBadAccepted:
    case kAcceptsPartOfPrompt:
      return entry_text(problem.serving.accepted, sequence);
    case kBadLog:
    case kHistoryLeftBehind:
      return "something else";
    default:
      return tokens;
  }
}

}  // namespace

Status describe_fault(const Problem& problem, int64_t sequence, uint32_t faults) {
  const int bit = std::countr_zero(faults);
  const auto fault = static_cast<Fault>(1U << bit);
  const Rule& rule = kRules.at(bit);
  switch (fault) {
    case kBadReadSlot:
      return describe_slot(problem, sequence, kInitial, problem.initial_state);
    case kBadWriteSlot:
      return describe_slot(problem, sequence, kFinal, problem.final_state);
    case kBadTokenSlot:
      return describe_slot(problem, sequence, kTokens, problem.token_states);
    case kBadCheckpointSlot:
      return describe_slot(problem, sequence, kCheckpoints, problem.checkpoints);
    case kSlotConflict:
      return describe_conflict(problem, sequence, rule);
    default:
      return invalid(
          rule.argument, rule.expected,
          found_text(problem, sequence, fault) + " in entry " + std::to_string(sequence));
  }
}

Status describe_alarm(const Alarm& alarm) {
  const Rule& rule = kRules.at(std::countr_zero(alarm.faults));
  const char* argument = (alarm.faults & -alarm.faults) == kSlotConflict
                             ? "read_slots, write_slots, token_slots or checkpoint_slots"
                             : rule.argument;
  Status status = invalid(argument, rule.expected,
                          "otherwise in entry " + std::to_string(alarm.sequence) +
                              " of an earlier call on this GPU. That sequence's results are NaN, "
                              "and its stored state is unchanged. This call has not run");
  status.code = DELTARULE_EARLIER_FAULT;
  return status;
}

}  // namespace deltarule::detail
