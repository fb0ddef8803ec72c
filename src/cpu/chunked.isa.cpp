// The chunked kernel. The state lives in scratch, as strips that each chunk advances in turn.
#include "cpu/recurrent.hpp"
#include "cpu/simd/pairs.hpp"
#include "cpu/step.hpp"
#include "cpu/strip.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

static_assert(kColumnUnit % kTileColumns == 0);

// Followed by the strips, and by the same state in plain rows for the last tokens.
struct Scratch {
  Chunk chunk;
  PairedChunk paired;
  Token single_tokens[kChunkTokens];
  Prefetcher::Line lines[Prefetcher::kMostLines];
  float state_bounds[DELTARULE_MAX_HEAD_DIM / kTileColumns];  // at least each strip's largest |S|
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

class ChunkedRun {
 public:
  ChunkedRun(const Problem& problem, const Work& work, Scratch& scratch)
      : problem_(problem),
        work_(work),
        stream_(problem, work),
        snapshots_(problem, work, 0),
        scratch_(scratch),
        strips_(reinterpret_cast<float*>(&scratch + 1)),
        keys_(round_up(problem.key_dim, kPadding)),
        in_pairs_(reads_in_pairs(problem)),
        prefetcher_(stream_, prefetch_turns(keys_) * ceil_div(work.columns, kTileColumns),
                    scratch.lines) {}

  void run() {
    load_state();
    const int64_t chunked_tokens = work_.sequence.length / kChunkTokens * kChunkTokens;
    for (int64_t first = 0; first < chunked_tokens; first += kChunkTokens) {
      run_chunk(first);
    }
    if (chunked_tokens == work_.sequence.length) {
      save_state(pool_block(problem_, problem_.final_state, work_.sequence.write_slot, work_));
      return;
    }
    const StateBlock rows{strips_ + state_floats(keys_, work_.columns),
                          round_up(work_.columns, kPadding)};
    save_state(rows);
    finish_recurrent(problem_, work_, chunked_tokens, rows);
  }

 private:
  [[nodiscard]] float* strip(int64_t column) const { return strips_ + column * keys_; }
  [[nodiscard]] StateBlock strip_block(int column) const { return {strip(column), kTileColumns}; }
  [[nodiscard]] int strip_width(int column) const {
    return smaller(kTileColumns, work_.columns - column);
  }

  void load_state() {
    const StateBlock initial =
        pool_block(problem_, problem_.initial_state, work_.sequence.read_slot, work_);
    for (int column = 0; column < work_.columns; column += kTileColumns) {
      if (keys_ != problem_.key_dim || strip_width(column) != kTileColumns) {
        copy_state({}, strip_block(column), keys_, kTileColumns);
        for (Token& token : scratch_.single_tokens) {
          fill(token.value + column, kTileColumns, 0);
        }
      }
      copy_state(initial.from_column(column), strip_block(column), problem_.key_dim,
                 strip_width(column));
      scratch_.state_bounds[column / kTileColumns] = __builtin_inff();
    }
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

  void run_chunk(int64_t first) {
    const int64_t end = first + kChunkTokens;
    prepare_chunk(problem_, stream_, first, scratch_.chunk);
    prefetcher_.aim_at(end, smaller(end + kChunkTokens, work_.sequence.length));

    const bool whole = !scratch_.chunk.grows && !snapshots_.due_by(end - 1);
    bool has_single_tokens = false;
    for (int column = 0; column < work_.columns; column += kTileColumns) {
      ValueTile outputs;
      if (!whole || !advance_strip(first, column, outputs)) {
        if (!has_single_tokens) {
          stream_.read(first, kChunkTokens, scratch_.single_tokens);
          has_single_tokens = true;
        }
        step_strip(first, column, outputs);
      }
      stream_.write_outputs(first, column, outputs);
    }
    snapshots_.skip_to(end - 1);
    snapshots_.take(end, [this](const StateBlock& target) { save_state(target); });
  }

  // Returns false, with the strip unchanged, if the state might reach its limit within the chunk.
  bool advance_strip(int64_t first, int column, ValueTile& outputs) {
    const int next_column = column + kTileColumns < work_.columns ? column + kTileColumns : 0;
    const Strip part{strip(column), keys_, strip(next_column)};
    ValueTile updates;
    stream_.read_values(first, column, scratch_.chunk.betas, updates);
    read(part, updates, outputs);
    if (problem_.state_limit > 0 && !stays_within_limit(column, updates)) {
      return false;
    }
    write_strip(scratch_.chunk, part, prefetcher_, updates);
    return true;
  }

  void read(const Strip& part, ValueTile& updates, ValueTile& outputs) {
#ifdef __AVX512F__
    if (in_pairs_) {
      if (part.state == strips_) {
        pair_chunk(scratch_.chunk, keys_, scratch_.paired);
      }
      read_strip_in_pairs(scratch_.chunk, scratch_.paired, part, prefetcher_, updates, outputs);
      return;
    }
#endif
    read_strip(scratch_.chunk, part, prefetcher_, updates, outputs);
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
    growth *= scratch_.chunk.largest_key;

    constexpr float kRoundingMargin = 1.001F;
    float& bound = scratch_.state_bounds[column / kTileColumns];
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
      take_step({.token = &scratch_.single_tokens[token],
                 .value = scratch_.single_tokens[token].value + column,
                 .output = outputs.at[token],
                 .keys = keys_,
                 .columns = kTileColumns,
                 .state_limit = problem_.state_limit,
                 .source = strip_block(column),
                 .target = strip_block(column)});
    }
    scratch_.state_bounds[column / kTileColumns] = __builtin_inff();
  }

  const Problem& problem_;
  const Work& work_;
  const TokenStream stream_;
  Snapshots snapshots_;
  Scratch& scratch_;
  float* strips_;
  int keys_;
  bool in_pairs_;
  Prefetcher prefetcher_;
};

}  // namespace

size_t chunked_scratch_bytes(int32_t key_dim, int32_t columns) {
  return sizeof(Scratch) + 2 * sizeof(float) * state_floats(key_dim, columns);
}

void run_chunked(const Problem& problem, const Work& work, void* scratch) {
  ChunkedRun(problem, work, *static_cast<Scratch*>(scratch)).run();
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
