#include "plan/backward_rounds.hpp"

#include <algorithm>

#include "plan/workspace.hpp"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int64_t kHeadsToFillAChip = 2048;  // over all of a round's sequences

void skip_sequences(StateView& view, int64_t count) {
  view.data = bytes_after(view.data, count * view.slot_stride * element_bytes(view.dtype));
}

void skip_sequences(TokenView& view, int64_t count) {
  view.data = bytes_after(view.data, count * view.batch_stride * element_bytes(view.dtype));
}

void redirect(const Problem& problem, ParameterView& gradient, const float* parts, int64_t number) {
  if (gradient.present()) {
    const int64_t channels = parameter_channels(problem, gradient);
    const int64_t skipped = number * problem.g.heads * channels * int64_t{sizeof(float)};
    gradient = {bytes_after(parts, skipped), channels, gradient.channel_stride, DELTARULE_F32};
  }
}

}  // namespace

int32_t parameter_channels(const Problem& problem, const ParameterView& gradient) {
  return gradient.channel_stride != 0 ? problem.key_dim : 1;
}

Status plan_rounds(const Problem& problem, const Gradients& gradients, const Chip& chip,
                   void* workspace, Rounds& rounds) {
  rounds.sequences =
      std::max(ceil_div<int64_t>(problem.batch * problem.tokens, kChunk),
               ceil_div<int64_t>(kHeadsToFillAChip, std::max(problem.value_heads, 1)));
  rounds.count = std::max<int64_t>(ceil_div(problem.sequences, rounds.sequences), 1);
  Workspace parts(workspace);
  const auto take_parts = [&](const ParameterView& gradient) {
    const int64_t count = rounds.count * problem.g.heads * parameter_channels(problem, gradient);
    return parts.take_floats(rounds.count > 1 && gradient.present() ? count : 0);
  };
  rounds.parameter_parts[0] = take_parts(gradients.a_log);
  rounds.parameter_parts[1] = take_parts(gradients.dt_bias);
  rounds.passes = parts.rest();

  const Round largest = round_of(problem, gradients, rounds, 0);
  Plan plan;
  plan.borrows_gradients = rounds.count == 1;
  DELTARULE_TRY(make_plan(largest.problem, largest.gradients, chip, rounds.passes, plan));
  rounds.kernel = kernel_name(plan);
  rounds.workspace_bytes = parts.used() + plan.workspace_bytes;
  return {};
}

Round round_of(const Problem& problem, const Gradients& gradients, const Rounds& rounds,
               int64_t number) {
  Round round{problem, gradients};
  if (rounds.count == 1) {
    return round;
  }
  Problem& own = round.problem;
  Gradients& d_own = round.gradients;
  const int64_t first = number * rounds.sequences;
  own.sequences = std::min(rounds.sequences, problem.sequences - first);
  for (StateView* view : {&own.initial_state, &d_own.initial_state, &d_own.final_state}) {
    skip_sequences(*view, first);
  }
  if (problem.cu_seqlens.present()) {
    own.screened += first;
  } else {
    own.batch = own.sequences;
    for (TokenView* view : {&own.q, &own.k, &own.v, &own.g, &own.beta, &own.w, &d_own.out, &d_own.q,
                            &d_own.k, &d_own.v, &d_own.g, &d_own.beta, &d_own.w}) {
      skip_sequences(*view, first);
    }
  }
  redirect(problem, d_own.a_log, rounds.parameter_parts[0], number);
  redirect(problem, d_own.dt_bias, rounds.parameter_parts[1], number);
  return round;
}

}  // namespace deltarule::detail::gpu::backward
