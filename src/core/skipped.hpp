// The results that no kernel computes: those of skipped sequences, and the rows between sequences.
// Each function calls fill(Run) for a `Share` of them.
#pragma once

#include <cstdint>

#include "core/gradients.hpp"
#include "core/sequence.hpp"

namespace deltarule::detail {

// Elements that lie together in memory.
struct Run {
  void* data;
  int32_t dtype;
  int64_t first;
  int32_t count;
};

// Every `parts`th run, from number `part` on.
struct Share {
  int64_t part = 0;
  int64_t parts = 1;
};

// NaN makes a fault hard to miss. A caller who passes `faults` is told there, and gets zeros.
DELTARULE_SHARED float filler(const Problem& problem, bool faulty) {
  return faulty && problem.faults == nullptr ? __builtin_nanf("") : 0.0F;
}

// Every head of the rows [begin, end), which are counted through the whole batch.
template <typename Fill>
DELTARULE_SHARED void for_rows(const Problem& problem, const TokenView& view, int32_t channels,
                               int64_t begin, int64_t end, Share share, const Fill& fill) {
  const int64_t runs = view.present() ? (end - begin) * view.heads : 0;
  for (int64_t run = share.part; run < runs; run += share.parts) {
    const auto row = static_cast<uint32_t>(begin + run / view.heads);
    const auto tokens = static_cast<uint32_t>(problem.tokens);
    fill(Run{view.data, view.dtype,
             row / tokens * view.batch_stride + row % tokens * view.token_stride +
                 run % view.heads * view.head_stride,
             view.per_channel ? channels : 1});
  }
}

// One head's state, `offset` elements into a pool.
template <typename Fill>
DELTARULE_SHARED void for_state(const Problem& problem, const StateView& pool, int64_t offset,
                                Share share, const Fill& fill) {
  const bool by_key = problem.state_layout == DELTARULE_STATE_KV;
  const int32_t rows = by_key ? problem.key_dim : problem.value_dim;
  for (int64_t row = share.part; row < rows; row += share.parts) {
    fill(Run{pool.data, pool.dtype, offset + row * (by_key ? pool.key_stride : pool.value_stride),
             by_key ? problem.value_dim : problem.key_dim});
  }
}

// One head of a skipped sequence: its output and, if it is faulty, the states that the call
// returns.
template <typename Fill>
DELTARULE_SHARED void for_skipped_head(const Problem& problem, const Sequence& sequence,
                                       int64_t index, int32_t head, Share share, const Fill& fill) {
  const TokenView& out = problem.out;
  for (int64_t token = share.part; token < sequence.length; token += share.parts) {
    fill(Run{out.data, out.dtype, out.offset(sequence.batch, sequence.first_row + token, head),
             problem.value_dim});
  }
  if (sequence.faults == 0) {
    return;
  }
  if (problem.pools.returns_final_state) {
    for_state(problem, problem.final_state, problem.final_state.offset(index, head), share, fill);
  }
  const int64_t token_states = problem.pools.returns_token_states ? problem.token_state_count : 0;
  for (int64_t token = 0; token < token_states; ++token) {
    for_state(problem, problem.token_states,
              problem.token_states.offset(index, head) + token * problem.token_state_stride, share,
              fill);
  }
}

// Every gradient of the rows [begin, end).
template <typename Fill>
DELTARULE_SHARED void for_row_gradients(const Problem& problem, const Gradients& gradients,
                                        int64_t begin, int64_t end, Share share, const Fill& fill) {
  gradients.for_token_gradients(problem, [&](const TokenView& view, int32_t channels) {
    for_rows(problem, view, channels, begin, end, share, fill);
  });
}

// The gradient of a faulty sequence's initial state, and those that sum over it if it is NaN.
template <typename Fill>
DELTARULE_SHARED void for_faulty_gradients(const Problem& problem, const Gradients& gradients,
                                           int64_t index, const Fill& fill) {
  const StateView& state = gradients.initial_state;
  for (int32_t head = 0; state.present() && head < problem.value_heads; ++head) {
    for_state(problem, state, state.offset(index, head), {}, fill);
  }
  for (const ParameterView* view : {&gradients.a_log, &gradients.dt_bias}) {
    const int32_t heads = view->present() && problem.faults == nullptr ? problem.g.heads : 0;
    for (int32_t head = 0; head < heads; ++head) {
      // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): Gradients says that these are
      // written.
      fill(Run{const_cast<void*>(view->data), view->dtype, head * view->head_stride,
               view->channel_stride != 0 ? problem.key_dim : 1});
    }
  }
}

}  // namespace deltarule::detail
