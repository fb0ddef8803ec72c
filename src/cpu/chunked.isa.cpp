// The chunked kernel. The state lives in scratch, as strips that each chunk advances in turn.
#include <new>

#include "cpu/recurrent.hpp"
#include "cpu/simd/pairs.hpp"
#include "cpu/step.hpp"
#include "cpu/strip.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

static_assert(kColumnUnit % kTileColumns == 0);

// What the heads of a group use in turn.
struct Shared {
  Chunk chunk;
  PairedChunk paired;
  Token single_tokens[kChunkTokens];
};

int state_floats(int keys, int columns) {
  return round_up(keys, kPadding) * round_up(columns, kTileColumns);
}

bool reads_in_pairs([[maybe_unused]] const Problem& problem) {
#ifdef __AVX512F__
  return problem.variant == Variant::kScalar && problem.q.dtype == DELTARULE_BF16 &&
         pairs_are_fast();
#else
  return false;
#endif
}

class HeadRun {
 public:
  // `following` is the strips of the head whose turn comes next.
  HeadRun(const Problem& problem, const Work& work, Shared& shared, float* strips,
          const float* following)
      : problem_(problem),
        work_(work),
        stream_(problem, work_),
        snapshots_(problem, work_, 0),
        shared_(shared),
        strips_(strips),
        following_(following),
        keys_(round_up(problem.key_dim, kPadding)),
        in_pairs_(reads_in_pairs(problem)) {}

  [[nodiscard]] const TokenStream& stream() const { return stream_; }

  void load_state() {
    const StateBlock initial =
        pool_block(problem_, problem_.initial_state, work_.sequence.read_slot, work_);
    for (int column = 0; column < work_.columns; column += kTileColumns) {
      if (keys_ != problem_.key_dim || strip_width(column) != kTileColumns) {
        copy_state({}, strip_block(column), keys_, kTileColumns);
        for (Token& token : shared_.single_tokens) {
          fill(token.value + column, kTileColumns, 0);
        }
      }
      copy_state(initial.from_column(column), strip_block(column), problem_.key_dim,
                 strip_width(column));
      state_bounds_[column / kTileColumns] = __builtin_inff();
    }
  }

  void run_chunk(int64_t first, bool follows_sibling, Prefetcher& prefetcher) {
    const int64_t end = first + kChunkTokens;
    prepare_chunk(problem_, stream_, first, follows_sibling, shared_.chunk);

    const bool whole = !shared_.chunk.grows && !snapshots_.due_by(end - 1);
    bool has_single_tokens = false;
    for (int column = 0; column < work_.columns; column += kTileColumns) {
      ValueTile outputs;
      if (!whole || !advance_strip(first, column, prefetcher, outputs)) {
        if (!has_single_tokens) {
          stream_.read(first, kChunkTokens, shared_.single_tokens);
          has_single_tokens = true;
        }
        step_strip(first, column, outputs);
      }
      stream_.write_outputs(first, column, outputs);
    }
    snapshots_.skip_to(end - 1);
    snapshots_.take(end, [this](const StateBlock& target) { save_state(target); });
  }

  // Runs the tokens after the first `done`, with room for a state in `spare`.
  void finish(int64_t done, float* spare) const {
    if (done == work_.sequence.length) {
      save_state(pool_block(problem_, problem_.final_state, work_.sequence.write_slot, work_));
      return;
    }
    const StateBlock rows{spare, round_up(work_.columns, kPadding)};
    save_state(rows);
    finish_recurrent(problem_, work_, done, rows);
  }

 private:
  [[nodiscard]] float* strip(int64_t column) const { return strips_ + column * keys_; }
  [[nodiscard]] StateBlock strip_block(int column) const { return {strip(column), kTileColumns}; }
  [[nodiscard]] int strip_width(int column) const {
    return smaller(kTileColumns, work_.columns - column);
  }

  void save_strip(int column, const StateBlock& target) const {
    copy_state(strip_block(column), target.from_column(column), problem_.key_dim,
               strip_width(column));
  }

  void save_state(const StateBlock& target) const {
    for (int column = 0; column < work_.columns; column += kTileColumns) {
      save_strip(column, target);
    }
  }

  // Returns false, with the strip unchanged, if the state might reach its limit within the chunk.
  bool advance_strip(int64_t first, int column, Prefetcher& prefetcher, ValueTile& outputs) {
    const int next_column = column + kTileColumns;
    const Strip part{strip(column), keys_,
                     next_column < work_.columns ? strip(next_column) : following_};
    ValueTile updates;
    stream_.read_values(first, column, shared_.chunk.betas, updates);
    read(part, prefetcher, updates, outputs);
    if (problem_.state_limit > 0 && !stays_within_limit(column, updates)) {
      return false;
    }
    write_strip(shared_.chunk, part, prefetcher, updates);
    return true;
  }

  void read(const Strip& part, Prefetcher& prefetcher, ValueTile& updates, ValueTile& outputs) {
#ifdef __AVX512F__
    if (in_pairs_) {
      if (part.state == strips_) {
        pair_chunk(shared_.chunk, keys_, shared_.paired);
      }
      read_strip_in_pairs(shared_.chunk, shared_.paired, part, prefetcher, updates, outputs);
      return;
    }
#endif
    read_strip(shared_.chunk, part, prefetcher, updates, outputs);
  }

  // With no decay above 1, the chunk adds at most max |k| * sum |u| to any element.
  bool stays_within_limit(int column, const ValueTile& updates) {
    float growth = 0;
    for (int offset = 0; offset < kTileColumns; offset += kLanes) {
      Floats total{};
      for (const auto& update : updates.at) {
        total += magnitude(load(update + offset));
      }
      growth = __builtin_fmaxf(
          growth, largest(total < __builtin_inff() ? total : broadcast(__builtin_inff())));
    }
    growth *= shared_.chunk.largest_key;

    constexpr float kRoundingMargin = 1.001F;
    float& bound = state_bounds_[column / kTileColumns];
    bound = (bound + growth) * kRoundingMargin;
    if (!(bound < problem_.state_limit)) {
      const float now = largest(largest_magnitudes(strip(column), keys_ * kTileColumns));
      bound = (now + growth) * kRoundingMargin;
    }
    return bound < problem_.state_limit;
  }

  // The chunk token by token, where the states in between matter.
  void step_strip(int64_t first, int column, ValueTile& outputs) {
    Snapshots snapshots(problem_, work_, first);
    for (int token = 0; token < kChunkTokens; ++token) {
      if (token > 0) {
        snapshots.take(first + token,
                       [&](const StateBlock& target) { save_strip(column, target); });
      }
      take_step({.token = &shared_.single_tokens[token],
                 .value = shared_.single_tokens[token].value + column,
                 .output = outputs.at[token],
                 .keys = keys_,
                 .columns = kTileColumns,
                 .state_limit = problem_.state_limit,
                 .source = strip_block(column),
                 .target = strip_block(column)});
    }
    state_bounds_[column / kTileColumns] = __builtin_inff();
  }

  const Problem& problem_;
  const Work work_;
  const TokenStream stream_;
  Snapshots snapshots_;
  Shared& shared_;
  float* strips_;
  const float* following_;
  int keys_;
  bool in_pairs_;
  float state_bounds_[DELTARULE_MAX_HEAD_DIM / kTileColumns];  // at least each strip's largest |S|
};

// Followed by each head's strips, and by room for one more state.
struct Scratch {
  Shared shared;
  alignas(HeadRun) std::byte runs[kMostGroupHeads][sizeof(HeadRun)];
  alignas(Prefetcher) std::byte prefetcher[sizeof(Prefetcher)];
};

}  // namespace

size_t chunked_scratch_bytes(int32_t key_dim, int32_t columns, int32_t heads) {
  return sizeof(Scratch) + sizeof(float) * (heads + 1) * state_floats(key_dim, columns);
}

void run_chunked(const Problem& problem, const HeadGroup& group, void* memory) {
  Scratch& scratch = *static_cast<Scratch*>(memory);
  Work work = group.first;
  const auto state_of = [&](int64_t head) {
    return reinterpret_cast<float*>(&scratch + 1) +
           head * state_floats(problem.key_dim, work.columns);
  };
  HeadRun* runs[kMostGroupHeads];
  const TokenStream* streams[kMostGroupHeads];
  bool follows_sibling[kMostGroupHeads];
  const int siblings =
      problem.variant == Variant::kScalar ? problem.value_heads / problem.qk_heads : 1;
  for (int head = 0; head < group.heads; ++head) {
    const int ordinal = group.first.head + head;
    work.head =
        siblings > 1 ? sibling_head(problem.q, ordinal / siblings, ordinal % siblings) : ordinal;
    follows_sibling[head] = head > 0 && ordinal % siblings > 0;
    runs[head] = new (scratch.runs[head])
        HeadRun(problem, work, scratch.shared, state_of(head), state_of((head + 1) % group.heads));
    runs[head]->load_state();
    streams[head] = &runs[head]->stream();
  }
  const int turns =
      prefetch_turns(round_up(problem.key_dim, kPadding)) * ceil_div(work.columns, kTileColumns);
  auto& prefetcher = *new (scratch.prefetcher) Prefetcher(turns * group.heads);
  prefetcher.add(streams, group.heads);

  const int64_t length = work.sequence.length;
  int64_t done = 0;
  for (; done + kChunkTokens <= length; done += kChunkTokens) {
    const int64_t next = done + kChunkTokens;
    prefetcher.aim_at(next, smaller(next + kChunkTokens, length));
    for (int head = 0; head < group.heads; ++head) {
      runs[head]->run_chunk(done, follows_sibling[head], prefetcher);
    }
  }
  for (int head = 0; head < group.heads; ++head) {
    runs[head]->finish(done, state_of(group.heads));
  }
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
