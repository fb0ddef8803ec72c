// A first sweep keeps U, and the state before each stretch. The second goes through the stretches
// from last to first, replays each one's chunks to get their states, and goes back over them.
#include "cpu/backward/stretch_sums.hpp"
#include "cpu/simd/convert.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

constexpr int kStretchChunks = kStretch / kChunkTokens;

// The states follow it.
struct Scratch {
  Replay replays[kStretchChunks];
  ChunkGradients gradients;
  StretchSums sums;
};

int64_t stretch_count(int64_t length) { return (length + kStretch - 1) / kStretch; }

int64_t kept_floats(const StateShape& shape) {
  return shape.transposed_floats() + int64_t{kStretch} * shape.values;
}

class GroupSweep {
 public:
  GroupSweep(const Problem& problem, const Gradients& gradients, const Group& group, void* scratch)
      : problem_(problem),
        gradients_(gradients),
        group_(group),
        shape_(problem),
        scratch_(*static_cast<Scratch*>(scratch)),
        siblings_(problem.value_heads / problem.qk_heads),
        stretches_(stretch_count(group.sequence.length)) {}

  void run() {
    for (int sibling = 0; sibling < siblings_; ++sibling) {
      const Work work = work_of(sibling);
      read_state(gradients_.final_state, work, adjoint(sibling));
      if (gradients_.needs_states() && stretches_ > 0) {
        keep_stretches(work, sibling);
      }
    }
    for (int64_t stretch = stretches_ - 1; stretch >= 0; --stretch) {
      for (int sibling = 0; sibling < siblings_; ++sibling) {
        go_back_over(stretch, sibling);
      }
    }
    for (int sibling = 0; sibling < siblings_ && gradients_.initial_state.present(); ++sibling) {
      copy_state(
          shape_.block(adjoint(sibling)),
          pool_block(problem_, gradients_.initial_state, group_.sequence_index, work_of(sibling)),
          problem_.key_dim, problem_.value_dim);
    }
  }

 private:
  // The adjoint's, and then one for each later chunk of a stretch.
  [[nodiscard]] float* transposed(int index) const {
    return reinterpret_cast<float*>(&scratch_ + 1) + index * shape_.transposed_floats();
  }
  [[nodiscard]] float* adjoint(int sibling) const {
    return transposed(kStretchChunks) + sibling * shape_.floats();
  }
  [[nodiscard]] float* running_state() const { return adjoint(siblings_); }
  // The transposed state before a stretch, which its U follows.
  [[nodiscard]] float* kept(int64_t stretch, int sibling) const {
    return adjoint(siblings_ + 1) + (stretch * siblings_ + sibling) * kept_floats(shape_);
  }
  [[nodiscard]] float* kept_update(int64_t stretch, int sibling, int row) const {
    return kept(stretch, sibling) + shape_.transposed_floats() + int64_t{row} * shape_.values;
  }

  [[nodiscard]] Work work_of(int sibling) const {
    return {.sequence_index = group_.sequence_index,
            .sequence = group_.sequence,
            .head = sibling_head(problem_.q, group_.qk_head, sibling),
            .columns = problem_.value_dim};
  }

  void read_state(const StateView& view, const Work& work, float* state) const {
    __builtin_memset(state, 0, shape_.floats() * sizeof(float));
    if (view.present() && !group_.sequence.skipped) {
      copy_state(pool_block(problem_, view, group_.sequence_index, work), shape_.block(state),
                 problem_.key_dim, problem_.value_dim);
    }
  }

  [[nodiscard]] int tokens_from(int64_t first, int most) const {
    return static_cast<int>(smaller<int64_t>(most, group_.sequence.length - first));
  }

  // Tokens past the end change nothing.
  void read_chunk(const TokenStream& stream, int64_t first, Replay& replay) const {
    const int count = tokens_from(first, kChunkTokens);
    stream.read(first, count, replay.tokens);
    for (int index = count; index < kChunkTokens; ++index) {
      Token& token = replay.tokens[index] = {};
      for (int channel = 0; channel < shape_.keys; channel += kLanes) {
        store(token.decay + channel, broadcast(1));
      }
    }
    for (int index = 0; index < kChunkTokens; ++index) {
      const Token& token = replay.tokens[index];
      Token& copy = replay.chunk.tokens[index];
      for (int channel = 0; channel < shape_.keys; channel += kLanes) {
        store(copy.query + channel, load(token.query + channel));
        store(copy.key + channel, load(token.key + channel));
        store(copy.erase + channel, load(token.erase + channel));
        store(copy.decay + channel, load(token.decay + channel));
      }
    }
    fold_decays(shape_.keys, replay.chunk);
  }

  void copy_values(const float* row, float* copy) const {
    for (int column = 0; column < shape_.values; column += kLanes) {
      store(copy + column, load(row + column));
    }
  }

  void keep_stretches(const Work& work, int sibling) {
    const TokenStream stream(problem_, work);
    Replay& replay = scratch_.replays[0];
    read_state(problem_.initial_state, work, running_state());
    for (int64_t stretch = 0; stretch < stretches_; ++stretch) {
      shape_.transpose(running_state(), kept(stretch, sibling));
      for (int row = 0; row < tokens_from(stretch * kStretch, kStretch); row += kChunkTokens) {
        read_chunk(stream, stretch * kStretch + row, replay);
        advance_state(shape_, replay, running_state());
        for (int index = 0; index < kChunkTokens; ++index) {
          copy_values(replay.update[index], kept_update(stretch, sibling, row + index));
        }
      }
    }
  }

  void read_d_out(const Work& work, int64_t first) const {
    const TokenRows rows(gradients_.out, work, 0, problem_.value_dim);
    for (int index = 0; index < kChunkTokens; ++index) {
      float* row = scratch_.gradients.out[index];
      if (first + index < group_.sequence.length) {
        load_row(rows.at(first + index), rows.dtype, 0, rows.count, row);
      } else {
        __builtin_memset(row, 0, shape_.values * sizeof(float));
      }
    }
  }

  void go_back_over(int64_t stretch, int sibling) {
    const Work work = work_of(sibling);
    const TokenStream stream(problem_, work);
    const StretchSums::Place place{problem_, gradients_, work, stream, stretch * kStretch};
    const int rows = tokens_from(place.first, kStretch);
    const int chunks = (rows + kChunkTokens - 1) / kChunkTokens;
    const bool needs_states = gradients_.needs_states();
    const auto state_before = [&](int chunk) {
      return chunk == 0 ? kept(stretch, sibling) : transposed(chunk);
    };
    for (int chunk = 0; chunk < chunks; ++chunk) {
      Replay& replay = scratch_.replays[chunk];
      read_chunk(stream, place.first + int64_t{chunk} * kChunkTokens, replay);
      for (int index = 0; needs_states && index < kChunkTokens; ++index) {
        copy_values(kept_update(stretch, sibling, chunk * kChunkTokens + index),
                    replay.update[index]);
      }
      if (needs_states && chunk + 1 < chunks) {
        replay_transposed(shape_, replay, state_before(chunk), transposed(chunk + 1));
      }
    }
    for (int chunk = chunks - 1; chunk >= 0; --chunk) {
      const Replay& replay = scratch_.replays[chunk];
      const int first_row = chunk * kChunkTokens;
      read_d_out(work, place.first + first_row);
      if (needs_states) {
        shape_.transpose(adjoint(sibling), transposed(0));
      }
      retreat_adjoint(shape_, replay.chunk, scratch_.gradients, adjoint(sibling));
      if (needs_states) {
        find_key_gradients(shape_, replay, state_before(chunk), transposed(0), scratch_.gradients);
        for (int index = 0; index < smaller(kChunkTokens, rows - first_row); ++index) {
          scratch_.sums.add(place, first_row + index, replay.tokens[index], scratch_.gradients,
                            index);
        }
      }
    }
    if (needs_states) {
      scratch_.sums.write(place, rows, sibling + 1 == siblings_, group_);
    }
  }

  const Problem& problem_;
  const Gradients& gradients_;
  const Group& group_;
  StateShape shape_;
  Scratch& scratch_;
  int siblings_;
  int64_t stretches_;
};

}  // namespace

size_t group_scratch_bytes(const Problem& problem, int64_t longest) {
  const StateShape shape(problem);
  const int64_t siblings = problem.value_heads / problem.qk_heads;
  return sizeof(Scratch) + sizeof(float) * (kStretchChunks * shape.transposed_floats() +
                                            (siblings + 1) * shape.floats() +
                                            stretch_count(longest) * siblings * kept_floats(shape));
}

void run_group(const Problem& problem, const Gradients& gradients, const Group& group,
               void* scratch) {
  GroupSweep(problem, gradients, group, scratch).run();
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
