#include "cpu/recurrent.hpp"

#include "cpu/step.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

// The part of a state that is worked on at once: it fits the L1 cache and any thread's stack.
constexpr int kBlockFloats = 8192;
static_assert(kBlockFloats >= DELTARULE_MAX_HEAD_DIM * kPadding);

void run_token(const TokenStream& stream, int64_t position, Step step) {
  Token token;
  alignas(kCacheLine) float output[DELTARULE_MAX_HEAD_DIM];
  stream.read(position, 1, &token);
  step.token = &token;
  step.value = token.value;
  step.output = output;
  take_step(step);
  stream.write_output(position, output);
}

StateBlock final_block(const Problem& problem, const Work& work) {
  return pool_block(problem, problem.final_state, work.sequence.write_slot, work);
}

// Keeps the work's columns in fp32, padded, from token to token.
void finish_block(const Problem& problem, const Work& work, int64_t done, const StateBlock& start) {
  const int keys = round_up(problem.key_dim, kPadding);
  const int columns = round_up(work.columns, kPadding);
  alignas(kCacheLine) float floats[kBlockFloats];
  const StateBlock state{floats, problem.state_layout == DELTARULE_STATE_KV ? columns : keys,
                         DELTARULE_F32, problem.state_layout};
  if (keys != problem.key_dim || columns != work.columns) {
    copy_state({}, state, keys, columns);
  }
  copy_state(start, state, problem.key_dim, work.columns);

  const auto save = [&](const StateBlock& target) {
    copy_state(state, target, problem.key_dim, work.columns);
  };
  const TokenStream stream(problem, work);
  Snapshots snapshots(problem, work, done);
  for (int64_t position = done; position < work.sequence.length; ++position) {
    run_token(stream, position,
              {.keys = keys,
               .columns = columns,
               .state_limit = problem.state_limit,
               .source = state,
               .target = state});
    snapshots.take(position + 1, save);
  }
  save(final_block(problem, work));
}

}  // namespace

void finish_recurrent(const Problem& problem, const Work& work, int64_t done,
                      const StateBlock& start) {
  const int width = kBlockFloats / round_up(problem.key_dim, kPadding) / kPadding * kPadding;
  for (int column = 0; column < work.columns; column += width) {
    Work part = work;
    part.first_column += column;
    part.columns = smaller(width, work.columns - column);
    finish_block(problem, part, done, start.from_column(column));
  }
}

void run_recurrent(const Problem& problem, const Work& work) {
  const StateBlock source =
      pool_block(problem, problem.initial_state, work.sequence.read_slot, work);
  const StateBlock target = final_block(problem, work);
  const bool plain_decode = work.sequence.length == 1 && source.present() && target.present() &&
                            source.dtype == target.dtype && problem.key_dim % kPadding == 0 &&
                            work.columns % kPadding == 0 && !Snapshots(problem, work, 0).due_by(1);
  if (!plain_decode) {
    finish_recurrent(problem, work, 0, source);
    return;
  }
  run_token(TokenStream(problem, work), 0,
            {.keys = problem.key_dim,
             .columns = work.columns,
             .state_limit = problem.state_limit,
             .source = source,
             .target = target});
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
