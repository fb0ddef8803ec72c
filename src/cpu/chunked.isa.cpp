// The chunked kernel. The state lives in scratch as strips one register tile wide. Each strip stays
// in the L1 cache while a chunk reads it twice and rewrites it once.
#include "cpu/chunk.hpp"
#include "cpu/recurrent.hpp"
#include "cpu/simd/tile.hpp"
#include "cpu/step.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

static_assert(kColumnUnit % kTileColumns == 0 && kChunkTokens % kTileRows == 0);

constexpr int kWriteRows = 4;
static_assert(kPadding % kWriteRows == 0);

// Followed by the strips, and by the same state in plain rows for the last tokens.
struct Scratch {
  Token tokens[kChunkTokens];
  Chunk chunk;
  float outputs[kChunkTokens][kRowFloats];
  float state_bounds[DELTARULE_MAX_HEAD_DIM / kTileColumns];  // at least each strip's largest |S|
};

// U for one strip.
struct alignas(kCacheLine) Updates {
  float at[kChunkTokens][kTileColumns];
};

int state_floats(int keys, int columns) {
  return round_up(keys, kPadding) * round_up(columns, kTileColumns);
}

Floats largest_magnitudes(const float* floats, int count, Floats most) {
  for (int index = 0; index < count; index += kLanes) {
    most = at_least(most, magnitude(load(floats + index)));
  }
  return most;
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
        keys_(round_up(problem.key_dim, kPadding)) {}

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
        for (Token& token : scratch_.tokens) {
          __builtin_memset(token.value + column, 0, kTileColumns * sizeof(float));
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
    stream_.read(first, kChunkTokens, scratch_.tokens);
    prepare_chunk(scratch_.tokens, keys_, scratch_.chunk);
    prefetch_token_ = end;
    prefetch_piece_ = 0;
    prefetch_end_ = smaller(end + kChunkTokens, work_.sequence.length);

    const bool whole = !scratch_.chunk.grows && !snapshots_.due_by(end - 1);
    for (int column = 0; column < work_.columns; column += kTileColumns) {
      if (!whole || !advance_strip(column)) {
        step_strip(first, column);
      }
    }
    snapshots_.skip_to(end - 1);
    snapshots_.take(end, [this](const StateBlock& target) { save_state(target); });
    for (int token = 0; token < kChunkTokens; ++token) {
      stream_.write_output(first + token, scratch_.outputs[token]);
    }
  }

  // Returns false, with the strip unchanged, if the state might reach its limit within the chunk.
  bool advance_strip(int column) {
    Updates updates;
    find_updates(column, updates);
    if (problem_.state_limit > 0 && !stays_within_limit(column, updates)) {
      return false;
    }
    read_outputs(column, updates);
    write_updates(column, updates);
    return true;
  }

  void find_updates(int column, Updates& updates) const {
    const Chunk& chunk = scratch_.chunk;
    DELTARULE_UNROLL
    for (int first = 0; first < kChunkTokens; first += kTileRows) {
      Tile<> recalled;
      recalled.add_product(chunk.erase[first], kRowFloats, 1, strip(column), kTileColumns, keys_);
      recalled.for_each([&](int64_t row, int64_t offset, Floats total) DELTARULE_INLINE_LAMBDA {
        const int token = first + static_cast<int>(row);
        DELTARULE_UNROLL
        for (int earlier = 0; earlier < token; ++earlier) {
          total = multiply_add(broadcast(chunk.overlaps[Chunk::erase_overlap(token, earlier)]),
                               load(updates.at[earlier] + offset), total);
        }
        store(updates.at[token] + offset,
              load(scratch_.tokens[token].value + column + offset) - total);
      });
    }
  }

  void read_outputs(int column, const Updates& updates) const {
    const Chunk& chunk = scratch_.chunk;
    DELTARULE_UNROLL
    for (int first = 0; first < kChunkTokens; first += kTileRows) {
      Tile<> outputs;
      outputs.add_product(chunk.query[first], kRowFloats, 1, strip(column), kTileColumns, keys_);
      outputs.for_each([&](int64_t row, int64_t offset, Floats total) DELTARULE_INLINE_LAMBDA {
        const int token = first + static_cast<int>(row);
        DELTARULE_UNROLL
        for (int earlier = 0; earlier <= token; ++earlier) {
          total = multiply_add(broadcast(chunk.overlaps[Chunk::query_overlap(token, earlier)]),
                               load(updates.at[earlier] + offset), total);
        }
        store(scratch_.outputs[token] + column + offset, total);
      });
    }
  }

  void write_updates(int column, const Updates& updates) {
    const Chunk& chunk = scratch_.chunk;
    for (int64_t key = 0; key < keys_; key += kWriteRows) {
      float* rows = strip(column) + key * kTileColumns;
      Tile<kWriteRows> state;
      state.for_each([&](int64_t row, int64_t offset, Floats& vector) {
        vector = chunk.decay[key + row] * load(rows + row * kTileColumns + offset);
      });
      state.add_product(chunk.key[0] + key, 1, kRowFloats, updates.at[0], kTileColumns,
                        kChunkTokens);
      state.for_each([&](int64_t row, int64_t offset, Floats vector) {
        store(rows + row * kTileColumns + offset, vector);
      });
      prefetch_next_row();
    }
  }

  // The next chunk's rows lie too far apart for the hardware to find, and a burst of requests
  // would stall, so they are spread over the arithmetic.
  DELTARULE_INLINE void prefetch_next_row() {
    if (prefetch_token_ < prefetch_end_) {
      stream_.prefetch(prefetch_token_, prefetch_piece_);
      if (++prefetch_piece_ == TokenStream::kPieces) {
        prefetch_piece_ = 0;
        ++prefetch_token_;
      }
    }
  }

  // With no decay above 1, the chunk adds at most max |k| * sum |u| to any element.
  bool stays_within_limit(int column, const Updates& updates) {
    if (column == 0) {
      Floats most{};
      for (const Token& token : scratch_.tokens) {
        most = largest_magnitudes(token.key, keys_, most);
      }
      largest_key_ = largest(most);
    }
    float growth = 0;
    for (int offset = 0; offset < kTileColumns; offset += kLanes) {
      Floats total{};
      for (const auto& update : updates.at) {
        total += magnitude(load(update + offset));
      }
      growth = __builtin_fmaxf(
          growth, largest(total < __builtin_inff() ? total : broadcast(__builtin_inff())));
    }
    growth *= largest_key_;

    constexpr float kRoundingMargin = 1.001F;
    float& bound = scratch_.state_bounds[column / kTileColumns];
    bound = (bound + growth) * kRoundingMargin;
    if (!(bound < problem_.state_limit)) {
      const float now = largest(largest_magnitudes(strip(column), keys_ * kTileColumns, Floats{}));
      bound = (now + growth) * kRoundingMargin;
    }
    return bound < problem_.state_limit;
  }

  // The chunk token by token, where the states in between matter.
  void step_strip(int64_t first, int column) {
    Snapshots snapshots(problem_, work_, first);
    for (int token = 0; token < kChunkTokens; ++token) {
      if (token > 0) {
        snapshots.take(first + token,
                       [&](const StateBlock& target) { save_strip(column, target); });
      }
      take_step({.token = &scratch_.tokens[token],
                 .value = scratch_.tokens[token].value + column,
                 .output = scratch_.outputs[token] + column,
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
  float largest_key_ = 0;
  int64_t prefetch_token_ = 0;
  int64_t prefetch_end_ = 0;
  int prefetch_piece_ = 0;
};

}  // namespace

size_t chunked_scratch_bytes(int32_t key_dim, int32_t columns) {
  return sizeof(Scratch) + 2 * sizeof(float) * state_floats(key_dim, columns);
}

void run_chunked(const Problem& problem, const Work& work, void* scratch) {
  ChunkedRun(problem, work, *static_cast<Scratch*>(scratch)).run();
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
