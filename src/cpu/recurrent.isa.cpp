#include "cpu/recurrent.hpp"

#include "cpu/schedule.hpp"
#include "cpu/step.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

// The part of a state that is worked on at once: it fits the L1 cache and any thread's stack.
constexpr int kBlockFloats = 8192;
static_assert(kBlockFloats >= DELTARULE_MAX_HEAD_DIM * kPadding);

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
  const bool padded = keys != problem.key_dim || columns != work.columns;
  // The first step reads the caller's state, and the last writes it, where that needs no
  // conversion.
  const auto is_direct = [&](const StateBlock& block) {
    return block.present() && block.dtype == state.dtype && block.layout == state.layout &&
           !padded && done < work.sequence.length;
  };
  if (padded) {
    copy_state({}, state, keys, columns);
  }
  StateBlock current = start;
  if (!is_direct(start)) {
    copy_state(start, state, problem.key_dim, work.columns);
    current = state;
  }
  const StateBlock end = final_block(problem, work);

  const auto save = [&](const StateBlock& place) {
    copy_state(state, place, problem.key_dim, work.columns);
  };
  const TokenStream stream(problem, work);
  Snapshots snapshots(problem, work, done);
  Token token;
  alignas(kCacheLine) float output[DELTARULE_MAX_HEAD_DIM];
  for (int64_t position = done; position < work.sequence.length; ++position) {
    const bool ends =
        position + 1 == work.sequence.length && is_direct(end) && !snapshots.due_by(position + 1);
    const StateBlock& target = ends ? end : state;
    stream.read(position, 1, &token);
    take_step({.token = &token,
               .value = token.value,
               .output = output,
               .keys = keys,
               .columns = columns,
               .state_limit = problem.state_limit,
               .source = current,
               .target = target});
    current = target;
    stream.write_output(position, output);
    snapshots.take(position + 1, save);
  }
  if (current.data == state.data) {
    save(end);
  }
}

// Steps states where they lie, each while the one before is still being written.
class Decoder {
 public:
  explicit Decoder(const Problem& problem) : problem_(problem) {}

  // Returns false, having done nothing, unless the work is one token from a pool to a pool.
  bool add(const Work& work, const StateBlock& source) {
    const StateBlock target = final_block(problem_, work);
    if (work.sequence.length != 1 || !source.present() || !target.present() ||
        source.dtype != target.dtype || target.rounding_seed != nullptr ||
        problem_.key_dim % kPadding != 0 || work.columns % kPadding != 0 ||
        Snapshots(problem_, work, 0).due_by(1)) {
      return false;
    }
    Place& place = places_[unfinished_ == &places_[0].open ? 1 : 0];
    const TokenStream stream(problem_, work);
    stream.read(0, 1, &place.token);
    place.open.step = {.token = &place.token,
                       .value = place.token.value,
                       .output = output_,
                       .keys = problem_.key_dim,
                       .columns = work.columns,
                       .state_limit = problem_.state_limit,
                       .source = source,
                       .target = target};
    overlap_steps(unfinished_, &place.open);
    unfinished_ = &place.open;
    stream.write_output(0, output_);
    return true;
  }

  void finish() const { overlap_steps(unfinished_, nullptr); }

 private:
  struct Place {
    Token token;
    OpenStep open;
  };

  Place places_[2];
  alignas(kCacheLine) float output_[DELTARULE_MAX_HEAD_DIM];
  const Problem& problem_;
  const OpenStep* unfinished_ = nullptr;
};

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

void run_recurrent(const Problem& problem, const Schedule& schedule, Range indices) {
  Decoder decoder(problem);
  for (int64_t index = indices.begin; index < indices.end; ++index) {
    if (Work work; schedule.short_work(index, work)) {
      const StateBlock source =
          pool_block(problem, problem.initial_state, work.sequence.read_slot, work);
      if (!decoder.add(work, source)) {
        finish_recurrent(problem, work, 0, source);
      }
    }
  }
  decoder.finish();
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
