// Where a sequence's convolution finds its history, and where it leaves the later ones.
#pragma once

#include <cstdint>

#include "core/drafts.hpp"

namespace deltarule::detail {

// Of channel 0. Without a view, the history is zeros.
struct HistoryPlace {
  const ChannelView* view = nullptr;
  int64_t offset = 0;
};

DELTARULE_SHARED HistoryPlace history_in(const ChannelView& view, int64_t slot, int64_t draft = 0) {
  return view.present() && slot >= 0 ? HistoryPlace{&view, view.offset(slot, draft)}
                                     : HistoryPlace{};
}

DELTARULE_SHARED HistoryPlace token_history(const Problem& problem, int64_t index, int64_t token) {
  const Convolution& convolution = problem.serving.convolution;
  return history_in(convolution.token_states,
                    token_slot(problem, index, convolution.drafts_share_slot ? 0 : token), token);
}

// For a sound sequence, before the call's recurrence has changed its log.
DELTARULE_SHARED HistoryPlace starting_history(const Problem& problem, const Sequence& sequence,
                                               int64_t index) {
  const Serving& serving = problem.serving;
  if (serving.resumes_token_state && sequence.read_slot >= 0) {
    return token_history(problem, index, resumed_token(problem, index));
  }
  const LogHeader* header =
      serving.log.takes_tokens() ? starting_header(problem, sequence, 0) : nullptr;
  return history_in(serving.convolution.state, sequence.read_slot,
                    header == nullptr ? 0 : accepted_history(*header, accepted_of(problem, index)));
}

// Whether each token leaves a history in the slot, of which the next call picks one.
DELTARULE_SHARED bool logs_histories(const Problem& problem, const Sequence& sequence) {
  return sequence.length > 0 && logs_as_drafts(problem.serving.log, sequence.length);
}

// Where the history after a draft goes, if anywhere.
DELTARULE_SHARED HistoryPlace draft_history(const Problem& problem, const Sequence& sequence,
                                            int64_t index, int64_t token) {
  const Convolution& convolution = problem.serving.convolution;
  if (logs_histories(problem, sequence)) {
    return history_in(convolution.state, sequence.write_slot, token);
  }
  return convolution.token_states.present() ? token_history(problem, index, token) : HistoryPlace{};
}

// Calls store(token, place) for each place that wants the history after a token, or after -1 in an
// empty sequence. These may overwrite the starting history.
template <typename Store>
DELTARULE_SHARED void for_stored_histories(const Problem& problem, const Sequence& sequence,
                                           int64_t index, const Store& store) {
  const Convolution& convolution = problem.serving.convolution;
  const bool logged = logs_histories(problem, sequence);
  const int64_t drafts = logged || convolution.token_states.present() ? sequence.length : 0;
  const int32_t checkpoints =
      convolution.checkpoints.present() ? problem.checkpoint_slots.columns : 0;
  // One loop, so that a kernel holds one copy of `store`.
  for (int64_t item = 0; item < drafts + checkpoints + (logged ? 0 : 1); ++item) {
    int64_t token = sequence.length - 1;
    HistoryPlace place = history_in(convolution.state, sequence.write_slot);
    if (item < drafts) {
      token = item;
      place = draft_history(problem, sequence, index, token);
    } else if (const auto entry = static_cast<int32_t>(item - drafts); entry < checkpoints) {
      place = history_in(convolution.checkpoints, checkpoint_slot(problem, index, entry));
      token = place.view == nullptr ? 0 : problem.checkpoint_positions.at(index, entry) - 1;
    }
    if (place.view != nullptr) {
      store(token, place);
    }
  }
}

// A flush moves the accepted draft's history to the front of its slot. This calls move(from, to)
// with the offsets of the elements of the channels first, first + step, and so on.
template <typename Move>
DELTARULE_SHARED void roll_back_history(const Problem& problem, const LogHeader& header,
                                        int64_t slot, int32_t accepted, int32_t first, int32_t step,
                                        const Move& move) {
  const Convolution& convolution = problem.serving.convolution;
  const ChannelView& view = convolution.state;
  const int32_t draft = accepted_history(header, accepted);
  for (int64_t channel = first; draft > 0 && channel < convolution.channels; channel += step) {
    for (int32_t column = 0; column < view.columns; ++column) {
      const int64_t within = channel * view.channel_stride + column * view.column_stride;
      move(view.offset(slot, draft) + within, view.offset(slot) + within);
    }
  }
}

}  // namespace deltarule::detail
