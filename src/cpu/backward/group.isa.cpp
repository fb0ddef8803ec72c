// A first sweep keeps U, and the state before each stretch. The second goes through the stretches
// from last to first, replays each one's chunks to get their states, and goes back over them.
#include "cpu/backward/group_memory.hpp"
#include "cpu/simd/convert.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

int64_t stretch_count(int64_t length) { return (length + kStretch - 1) / kStretch; }

class GroupSweep {
 public:
  GroupSweep(const Problem& problem, const Gradients& gradients, const Group& group, void* scratch)
      : problem_(problem),
        gradients_(gradients),
        group_(group),
        shape_(problem),
        places_(problem),
        scratch_(*static_cast<Scratch*>(scratch)),
        states_(reinterpret_cast<float*>(&scratch_ + 1)),
        siblings_(problem.value_heads / problem.qk_heads),
        stretches_(stretch_count(group.sequence.length)) {}

  // Siblings take turns at each stretch, while its rows' pages are still translated.
  void run() {
    for (int64_t stretch = 0; gradients_.needs_states() && stretch < stretches_; ++stretch) {
      for (int sibling = 0; sibling < siblings_; ++sibling) {
        advance_over(stretch, sibling);
      }
    }
    for (int sibling = 0; sibling < siblings_; ++sibling) {
      read_state(gradients_.final_state, sibling, adjoint(sibling));
    }
    for (int64_t stretch = stretches_ - 1; stretch >= 0; --stretch) {
      for (int sibling = 0; sibling < siblings_; ++sibling) {
        go_back_over(stretch, sibling);
      }
    }
    for (int sibling = 0; sibling < siblings_ && gradients_.initial_state.present(); ++sibling) {
      shape_.write(adjoint(sibling), block_of(gradients_.initial_state, sibling));
    }
  }

 private:
  [[nodiscard]] float* adjoint(int sibling) const { return states_ + places_.adjoint(sibling); }
  [[nodiscard]] float* state_before(int64_t stretch, int sibling, int chunk) const {
    return states_ + (chunk == 0 ? places_.kept(stretch, sibling) : places_.replayed(chunk));
  }
  [[nodiscard]] float* update_of(int64_t stretch, int sibling, int chunk) const {
    return states_ + places_.kept_update(stretch, sibling, chunk);
  }

  [[nodiscard]] Work work_of(int sibling) const {
    return {.sequence_index = group_.sequence_index,
            .sequence = group_.sequence,
            .head = sibling_head(problem_.q, group_.qk_head, sibling),
            .columns = problem_.value_dim};
  }

  [[nodiscard]] StateBlock block_of(const StateView& view, int sibling) const {
    return pool_block(problem_, view, group_.sequence_index, work_of(sibling));
  }

  void read_state(const StateView& view, int sibling, float* state) const {
    __builtin_memset(state, 0, shape_.floats() * sizeof(float));
    if (view.present() && !group_.sequence.skipped) {
      shape_.read(block_of(view, sibling), state);
    }
  }

  [[nodiscard]] int tokens_from(int64_t first, int most) const {
    return static_cast<int>(smaller<int64_t>(most, group_.sequence.length - first));
  }
  [[nodiscard]] int chunks_of(int64_t stretch) const {
    return (tokens_from(stretch * kStretch, kStretch) + kChunkTokens - 1) / kChunkTokens;
  }
  static int64_t first_token(int64_t stretch, int64_t chunk) {
    return stretch * kStretch + chunk * kChunkTokens;
  }

  // Each chunk of a stretch fetches its share of what another stretch keeps.
  void aim_at_kept(Lookahead& lookahead, int64_t stretch, int sibling, int chunk) const {
    if (0 <= stretch && stretch < stretches_) {
      const int64_t share = places_.kept_floats() / kStretchChunks;
      lookahead.kept.aim_at(state_before(stretch, sibling, 0) + chunk * share, share);
    }
  }

  // Tokens past the end change nothing.
  void pad_chunk(int count, Token* tokens) const {
    for (int index = count; index < kChunkTokens; ++index) {
      tokens[index] = {};
      fill(tokens[index].decay, shape_.keys, 1);
    }
  }

  void advance_over(int64_t stretch, int sibling) {
    const Work work = work_of(sibling);
    const TokenStream stream(problem_, work);
    Lookahead lookahead(problem_, work, work, advance_turns(shape_));
    lookahead.next_chunk.add_key_side();
    lookahead.next_chunk.add_value_side();
    if (stretch == 0) {
      read_state(problem_.initial_state, sibling, state_before(0, sibling, 0));
    }
    Chunk& chunk = scratch_.replays[0].chunk;
    float* const running = states_ + places_.replayed(1);
    for (int index = 0; index < chunks_of(stretch); ++index) {
      const int64_t first = first_token(stretch, index);
      const int count = tokens_from(first, kChunkTokens);
      stream.read(first, count, chunk.tokens);
      pad_chunk(count, chunk.tokens);
      fold_decays(shape_.keys, chunk);
      lookahead.next_chunk.aim_at_chunk(first + kChunkTokens);
      aim_at_kept(lookahead, stretch + 1, sibling, index);
      const bool keeps = index + 1 == kStretchChunks && stretch + 1 < stretches_;
      advance_state(shape_, chunk, index == 0 ? state_before(stretch, sibling, 0) : running,
                    keeps ? state_before(stretch + 1, sibling, 0) : running,
                    update_of(stretch, sibling, index), lookahead);
    }
  }

  void read_replay(const TokenStream& stream, int64_t first, Replay& replay) const {
    const int count = tokens_from(first, kChunkTokens);
    TokenScalars betas;
    stream.read_betas(first, count, betas);
    stream.read_key_side(first, count, betas, replay.tokens);
    pad_chunk(count, replay.tokens);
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

  // The rows that going back over a chunk reads and writes, apart from the key side.
  void add_gradient_rows(const StretchSums::Place& place, RowFetcher& rows) const {
    rows.add_value_side();
    rows.add(gradients_.out, problem_.value_dim);
    gradients_.for_token_gradients(problem_, [&](const TokenView& view, int32_t channels) {
      if (place.completes(view)) {
        rows.add(view, channels);
      }
    });
  }

  void go_back_over(int64_t stretch, int sibling) {
    const Work work = work_of(sibling);
    const TokenStream stream(problem_, work);
    const StretchSums::Place place{
        problem_, gradients_, work, stream, first_token(stretch, 0), sibling + 1 == siblings_};
    const int chunks = chunks_of(stretch);
    const bool needs_states = gradients_.needs_states();
    for (int chunk = 0; chunk < chunks; ++chunk) {
      read_replay(stream, first_token(stretch, chunk), scratch_.replays[chunk]);
    }
    if (needs_states) {
      replay_states(shape_, scratch_.replays, chunks - 1, update_of(stretch, sibling, 0),
                    state_before(stretch, sibling, 0), state_before(stretch, sibling, 1));
    }

    const int next_sibling = place.last_sibling ? 0 : sibling + 1;
    const int64_t next_stretch = place.last_sibling ? stretch - 1 : stretch;
    Lookahead lookahead(problem_, work, work_of(next_sibling), retreat_turns(shape_));
    add_gradient_rows(place, lookahead.next_chunk);
    lookahead.next_stretch.add_key_side();
    for (int chunk = chunks - 1; chunk >= 0; --chunk) {
      const Replay& replay = scratch_.replays[chunk];
      const int64_t first = first_token(stretch, chunk);
      read_d_out(work, first);
      find_value_gradients(shape_, replay.chunk, adjoint(sibling), scratch_.gradients);
      if (!needs_states) {
        retreat_adjoint(shape_, replay.chunk, scratch_.gradients, adjoint(sibling));
        continue;
      }
      lookahead.next_chunk.aim_at_chunk(first - kChunkTokens);
      lookahead.next_stretch.aim_at_chunk(first_token(next_stretch, chunk));
      aim_at_kept(lookahead, next_stretch, next_sibling, chunk);
      retreat_with_key_gradients(shape_, replay, update_of(stretch, sibling, chunk),
                                 state_before(stretch, sibling, chunk), scratch_.gradients,
                                 adjoint(sibling), lookahead);
      for (int index = 0; index < tokens_from(first, kChunkTokens); ++index) {
        scratch_.sums.add(place, chunk * kChunkTokens + index, replay.tokens[index],
                          scratch_.gradients, index);
      }
    }
    scratch_.sums.pass_parameters(place, group_);
  }

  const Problem& problem_;
  const Gradients& gradients_;
  const Group& group_;
  KeyStrips shape_;
  StatePlaces places_;
  Scratch& scratch_;
  float* states_;
  int siblings_;
  int64_t stretches_;
};

}  // namespace

size_t group_scratch_bytes(const Problem& problem, int64_t longest) {
  return sizeof(Scratch) + sizeof(float) * StatePlaces(problem).kept(stretch_count(longest), 0);
}

void run_group(const Problem& problem, const Gradients& gradients, const Group& group,
               void* scratch) {
  GroupSweep(problem, gradients, group, scratch).run();
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
