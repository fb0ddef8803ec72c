#include "cpu/strip.hpp"

#include "cpu/simd/pairs.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

constexpr int kTurnKeys = 64;  // keys between the prefetcher's turns
constexpr int kWriteRows = 4;
static_assert(kChunkTokens % kTileRows == 0 && kPadding % kWriteRows == 0 &&
              kTurnKeys % kPadding == 0);

// Calls visitor(first key) for each run of kStep keys, with the prefetcher's turns in between.
template <int kStep, typename Visitor>
DELTARULE_INLINE void walk_keys(int64_t keys, Prefetcher& prefetcher, Visitor visitor) {
  for (int64_t key = 0; key < keys;) {
    prefetcher.take_turn();
    const int64_t end = smaller(key + kTurnKeys, keys);
#pragma GCC unroll 1
    do {
      visitor(key);
      key += kStep;
    } while (key < end);
  }
}

// `rows` times the strip, for kTileRows tokens.
DELTARULE_INLINE Tile<> multiply(const float* rows, Strip strip, Prefetcher& prefetcher) {
  Tile<> product;
  walk_keys<kPadding>(strip.keys, prefetcher, [&](int64_t key) DELTARULE_INLINE_LAMBDA {
    product.add_product(rows + key, kTokenFloats, 1, strip.state + key * kTileColumns, kTileColumns,
                        kPadding);
  });
  return product;
}

// Only earlier tokens enter each sum, so a token's NaN or outlier cannot reach back.
DELTARULE_INLINE void solve_updates(const Chunk& chunk, Tile<>& recalled, int first,
                                    ValueTile& updates) {
  recalled.for_each([&](int64_t row, int64_t offset, Floats total) DELTARULE_INLINE_LAMBDA {
    const int token = first + static_cast<int>(row);
    total *= chunk.erase.scales[token];
    DELTARULE_UNROLL
    for (int earlier = 0; earlier < token; ++earlier) {
      total = multiply_add(broadcast(chunk.overlaps[Chunk::erase_overlap(token, earlier)]),
                           load(updates.at[earlier] + offset), total);
    }
    store(updates.at[token] + offset, load(updates.at[token] + offset) - total);
  });
}

DELTARULE_INLINE void finish_outputs(const Chunk& chunk, Tile<>& read, int first,
                                     const ValueTile& updates, ValueTile& outputs) {
  read.for_each([&](int64_t row, int64_t offset, Floats total) DELTARULE_INLINE_LAMBDA {
    const int token = first + static_cast<int>(row);
    total *= chunk.query.scales[token];
    DELTARULE_UNROLL
    for (int earlier = 0; earlier <= token; ++earlier) {
      total = multiply_add(broadcast(chunk.overlaps[Chunk::query_overlap(token, earlier)]),
                           load(updates.at[earlier] + offset), total);
    }
    store(outputs.at[token] + offset, total);
  });
}

}  // namespace

int prefetch_turns(int keys) {
  return ceil_div(keys, kTurnKeys) * (2 * kChunkTokens / kTileRows + 1);
}

void read_strip(const Chunk& __restrict chunk, Strip strip, Prefetcher& __restrict prefetcher,
                ValueTile& __restrict updates, ValueTile& __restrict outputs) {
  DELTARULE_UNROLL
  for (int first = 0; first < kChunkTokens; first += kTileRows) {
    Tile<> recalled = multiply(chunk.erase.rows + first * kTokenFloats, strip, prefetcher);
    solve_updates(chunk, recalled, first, updates);
  }
  DELTARULE_UNROLL
  for (int first = 0; first < kChunkTokens; first += kTileRows) {
    Tile<> read = multiply(chunk.query.rows + first * kTokenFloats, strip, prefetcher);
    finish_outputs(chunk, read, first, updates, outputs);
  }
}

void write_strip(const Chunk& chunk, Strip strip, Prefetcher& __restrict prefetcher,
                 const ValueTile& updates) {
  ValueTile scaled;
  DELTARULE_UNROLL
  for (int token = 0; token < kChunkTokens; ++token) {
    DELTARULE_UNROLL
    for (int offset = 0; offset < kTileColumns; offset += kLanes) {
      store(scaled.at[token] + offset, chunk.key.scales[token] * load(updates.at[token] + offset));
    }
  }
  const float* keys = chunk.key.rows;
  walk_keys<kWriteRows>(strip.keys, prefetcher, [&](int64_t key) DELTARULE_INLINE_LAMBDA {
    float* rows = strip.state + key * kTileColumns;
    Tile<kWriteRows> state;
    state.for_each([&](int64_t row, int64_t offset, Floats& vector) {
      vector = chunk.decay[key + row] * load(rows + row * kTileColumns + offset);
    });
    // Where U does not fit the registers, the compiler would spill it and load it for every use.
    const float* update_rows = scaled.at[0];
    if constexpr (kTileVectors * (kChunkTokens + kWriteRows) >= kRegisters) {
      asm volatile("" : "+r"(update_rows));
    }
    state.add_product(keys + key, 1, kTokenFloats, update_rows, kTileColumns, kChunkTokens);
    state.for_each([&](int64_t row, int64_t offset, Floats vector) {
      store(rows + row * kTileColumns + offset, vector);
      if (offset * sizeof(float) % kCacheLine == 0) {
        __builtin_prefetch(strip.next + (key + row) * kTileColumns + offset);
      }
    });
  });
}

#ifdef __AVX512F__
static_assert(kTileRows == kChunkTokens);

void pair_chunk(const Chunk& chunk, int keys, PairedChunk& paired) {
  const auto pair_row = [keys](const float* row, float* pairs) {
    for (int key = 0; key < keys; key += 2 * kLanes) {
      const Floats second = key + kLanes < keys ? load(row + key + kLanes) : Floats{};
      store(pairs + key / 2, pair_neighbours(load(row + key), second));
    }
  };
  for (int token = 0; token < kChunkTokens; ++token) {
    pair_row(chunk.tokens[token].key, paired.key[token]);
    pair_row(chunk.tokens[token].query, paired.query[token]);
  }
}

void read_strip_in_pairs(const Chunk& __restrict chunk, PairedChunk& __restrict paired, Strip strip,
                         Prefetcher& __restrict prefetcher, ValueTile& __restrict updates,
                         ValueTile& __restrict outputs) {
  const auto multiply_pairs = [&](const float* rows, auto paired_state) DELTARULE_INLINE_LAMBDA {
    Tile<> product;
    walk_keys<kPadding>(strip.keys, prefetcher, [&](int64_t key) DELTARULE_INLINE_LAMBDA {
      DELTARULE_UNROLL
      for (int64_t pair = key / 2; pair < (key + kPadding) / 2; ++pair) {
        const Floats right[] = {paired_state(pair, 0), paired_state(pair, kLanes)};
        product.add_outer_product<multiply_add_pairs>(rows + pair, kRowFloats / 2, right);
      }
    });
    return product;
  };
  const float* state = strip.state;
  Tile<> recalled = multiply_pairs(paired.key[0], [&](int64_t pair, int offset) {
    const float* first = state + 2 * pair * kTileColumns + offset;
    const Floats pairs = pair_rows(load(first), load(first + kTileColumns));
    store(paired.state[pair] + offset, pairs);
    return pairs;
  });
  solve_updates(chunk, recalled, 0, updates);
  Tile<> read = multiply_pairs(
      paired.query[0], [&](int64_t pair, int offset) { return load(paired.state[pair] + offset); });
  finish_outputs(chunk, read, 0, updates, outputs);
}
#endif

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
