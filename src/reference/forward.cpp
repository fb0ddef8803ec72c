#include "reference/forward.hpp"

#include <algorithm>
#include <vector>

#include "core/sequence.hpp"
#include "cpu/threads.hpp"
#include "reference/recurrence.hpp"

namespace deltarule::detail::reference {
namespace {

constexpr int64_t kFewTokens = 16;  // not worth waking threads for

void write_snapshots(const Problem& problem, int64_t index, int32_t head, int64_t token,
                     State state) {
  if (const StateView& view = problem.token_states; view.present()) {
    if (const int64_t slot = token_slot(problem, index, token); slot >= 0) {
      write_state(problem, view, view.offset(slot, head) + token * problem.token_state_stride,
                  state);
    }
  }
  for (int32_t entry = 0; entry < problem.checkpoint_slots.columns; ++entry) {
    const int64_t slot = checkpoint_slot(problem, index, entry);
    if (slot >= 0 && problem.checkpoint_positions.at(index, entry) == token + 1) {
      write_state(problem, problem.checkpoints, problem.checkpoints.offset(slot, head), state);
    }
  }
}

// `state` starts as zeros.
void run_head(const Problem& problem, const Sequence& sequence, int64_t index, int32_t head,
              State state) {
  if (const StateView& view = problem.initial_state; sequence.read_slot >= 0) {
    read_state(problem, view, view.offset(sequence.read_slot, head), state);
  }
  for (int64_t token = 0; token < sequence.length; ++token) {
    const Place place{sequence.batch, sequence.first_row + token, head};
    const Row out = advance(problem, read_token(problem, place), state);
    write_row(problem.out, place, problem.value_dim, out);
    write_snapshots(problem, index, head, token, state);
  }
  if (const StateView& view = problem.final_state; sequence.write_slot >= 0) {
    write_state(problem, view, view.offset(sequence.write_slot, head), state);
  }
}

}  // namespace

Status forward(const Problem& problem, const deltarule_context& context) {
  const size_t state_size = static_cast<size_t>(problem.key_dim) * problem.value_dim;
  std::vector<double> states(state_size * problem.value_heads);
  for (int64_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    if (sequence.skipped) {
      continue;
    }
    std::ranges::fill(states, 0.0);
    const int32_t threads = sequence.length > kFewTokens ? cpu::thread_count(context) : 1;
    const int32_t workers = std::min(threads, problem.value_heads);
    cpu::parallel(
        context, workers,
        [&](int32_t worker) {
          for (int32_t head = worker; head < problem.value_heads; head += workers) {
            run_head(problem, sequence, index, head, {&states[head * state_size], state_size});
          }
        },
        cpu::Denormals::kKept);
  }
  return {};
}

}  // namespace deltarule::detail::reference
