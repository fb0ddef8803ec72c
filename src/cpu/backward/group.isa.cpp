// A first sweep keeps the state before each stretch. The second goes through the stretches from
// last to first, replays each one's chunks to get their states, and goes back over them.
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
        keep_starts(work, sibling);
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
  // One for each chunk of a stretch, and then the adjoint's.
  [[nodiscard]] float* transposed(int index) const {
    return reinterpret_cast<float*>(&scratch_ + 1) + index * shape_.transposed_floats();
  }
  [[nodiscard]] float* adjoint(int sibling) const {
    return transposed(kStretchChunks + 1) + sibling * shape_.floats();
  }
  [[nodiscard]] float* start(int64_t stretch, int sibling) const {
    return adjoint(sibling) + (stretch + 1) * siblings_ * shape_.floats();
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

  void keep_starts(const Work& work, int sibling) {
    const TokenStream stream(problem_, work);
    read_state(problem_.initial_state, work, start(0, sibling));
    for (int64_t stretch = 1; stretch < stretches_; ++stretch) {
      float* state = start(stretch, sibling);
      __builtin_memcpy(state, start(stretch - 1, sibling), shape_.floats() * sizeof(float));
      for (int64_t first = (stretch - 1) * kStretch; first < stretch * kStretch;
           first += kChunkTokens) {
        read_chunk(stream, first, scratch_.replays[0]);
        advance_state(shape_, scratch_.replays[0], state);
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
    for (int chunk = 0; chunk < chunks; ++chunk) {
      read_chunk(stream, place.first + int64_t{chunk} * kChunkTokens, scratch_.replays[chunk]);
      if (needs_states) {
        shape_.transpose(start(stretch, sibling), transposed(chunk));
        advance_state(shape_, scratch_.replays[chunk], start(stretch, sibling));
      }
    }
    for (int chunk = chunks - 1; chunk >= 0; --chunk) {
      const Replay& replay = scratch_.replays[chunk];
      const int first_row = chunk * kChunkTokens;
      read_d_out(work, place.first + first_row);
      if (needs_states) {
        shape_.transpose(adjoint(sibling), transposed(kStretchChunks));
      }
      retreat_adjoint(shape_, replay.chunk, scratch_.gradients, adjoint(sibling));
      if (needs_states) {
        find_key_gradients(shape_, replay, transposed(chunk), transposed(kStretchChunks),
                           scratch_.gradients);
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
  const int64_t states = (stretch_count(longest) + 1) * (problem.value_heads / problem.qk_heads);
  return sizeof(Scratch) + sizeof(float) * ((kStretchChunks + 1) * shape.transposed_floats() +
                                            states * shape.floats());
}

void run_group(const Problem& problem, const Gradients& gradients, const Group& group,
               void* scratch) {
  GroupSweep(problem, gradients, group, scratch).run();
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
