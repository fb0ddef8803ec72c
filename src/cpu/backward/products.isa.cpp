#include "cpu/backward/products.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

using ChunkVectors = Floats[kChunkTokens];

// products = rows x state, for one vector of values. The sum over keys runs along the lanes, and
// folding them costs less than a transposed copy of the state would.
DELTARULE_INLINE void sum_over_keys(const KeyStrips& shape, const float* rows, const float* state,
                                    int value, ChunkVectors& products) {
  constexpr int kHalf = kLanes / 2;
  Floats folded[kChunkTokens][kHalf];
  for (int lane = 0; lane < kHalf; ++lane) {
    for (int first = 0; first < kChunkTokens; first += kTileRows) {
      Floats low[kTileRows] = {};
      Floats high[kTileRows] = {};
      for (int64_t key = 0; key < shape.keys; key += kTileColumns) {
        const float* row = state + shape.offset(key, value + lane);
        DELTARULE_UNROLL
        for (int64_t column = 0; column < kTileColumns; column += kLanes) {
          const Floats low_state = load(row + column);
          const Floats high_state = load(row + kHalf * kTileColumns + column);
          DELTARULE_UNROLL
          for (int token = 0; token < kTileRows; ++token) {
            const Floats factor = load(rows + (first + token) * kTokenFloats + key + column);
            low[token] = multiply_add(factor, low_state, low[token]);
            high[token] = multiply_add(factor, high_state, high[token]);
          }
        }
      }
      DELTARULE_UNROLL
      for (int token = 0; token < kTileRows; ++token) {
        exchange<kHalf>(low[token], high[token]);
        folded[first + token][lane] = low[token] + high[token];
      }
    }
  }
  DELTARULE_UNROLL
  for (int token = 0; token < kChunkTokens; ++token) {
    products[token] = row_sums<kHalf / 2>(folded[token]);
  }
}

// product = rows x the transposed state, in the strip of `key`.
void sum_over_values(const KeyStrips& shape, const float* rows, int64_t pitch, const float* state,
                     int key, ChunkRows& product) {
  for (int first = 0; first < kChunkTokens; first += kTileRows) {
    Tile<> tile;
    tile.add_product(rows + first * pitch, pitch, 1, state + shape.offset(key), kTileColumns,
                     shape.values);
    tile.for_each([&](int64_t row, int64_t column, Floats& sum)
                      DELTARULE_INLINE_LAMBDA { store(product[first + row] + key + column, sum); });
  }
}

DELTARULE_INLINE Tile<> load_tile(const float* corner) {
  Tile<> tile;
  tile.for_each([&](int64_t row, int64_t column, Floats& sum)
                    DELTARULE_INLINE_LAMBDA { sum = load(corner + row * kTileColumns + column); });
  return tile;
}

DELTARULE_INLINE void store_tile(Tile<>& tile, float* corner) {
  tile.for_each([&](int64_t row, int64_t column, Floats& sum)
                    DELTARULE_INLINE_LAMBDA { store(corner + row * kTileColumns + column, sum); });
}

DELTARULE_INLINE void decay_tile(Tile<>& tile, const float* decay) {
  tile.for_each([&](int64_t /*row*/, int64_t column, Floats& sum)
                    DELTARULE_INLINE_LAMBDA { sum *= load(decay + column); });
}

DELTARULE_INLINE void advance_tile(const KeyStrips& shape, const Chunk& chunk, const float* update,
                                   int key, int value, Tile<>& tile) {
  decay_tile(tile, chunk.decay + key);
  tile.add_product(update + value, 1, shape.values, chunk.tokens[0].key + key, kTokenFloats,
                   kChunkTokens);
}

DELTARULE_INLINE void retreat_tile(const Chunk& chunk, const ChunkGradients& gradients, int key,
                                   int value, float* corner) {
  Tile<> tile = load_tile(corner);
  decay_tile(tile, chunk.decay + key);
  tile.add_product(gradients.out[0] + value, 1, kRowFloats, chunk.tokens[0].query + key,
                   kTokenFloats, kChunkTokens);
  tile.add_product(gradients.negated_value[0] + value, 1, kRowFloats, chunk.tokens[0].erase + key,
                   kTokenFloats, kChunkTokens);
  store_tile(tile, corner);
}

// [late, early]: the dot product of a row of `rows` with an earlier or the same row of U.
using Overlaps = float[kChunkTokens][kChunkTokens];

void overlaps_with_update(const ChunkRows& rows, const float* update, int64_t values,
                          Overlaps& overlaps) {
  Floats products[kChunkTokens * kChunkTokens];
  DELTARULE_UNROLL
  for (int late = 0; late < kChunkTokens; ++late) {
    Floats sums[kChunkTokens] = {};
    for (int64_t column = 0; column < values; column += kLanes) {
      DELTARULE_UNROLL
      for (int early = 0; early <= late; ++early) {
        sums[early] += load(rows[late] + column) * load(update + early * values + column);
      }
    }
    __builtin_memcpy(products + late * kChunkTokens, sums, sizeof sums);
  }
  float* flat = reinterpret_cast<float*>(&overlaps);
  for (int pair = 0; pair < kChunkTokens * kChunkTokens; pair += kLanes) {
    store(flat + pair, row_sums(products + pair));
  }
}

// Completes one vector of channels. On entry `query`, `erase` and `key` hold the products with the
// two states, and `carried` is S . dS. A log decay's gradient sums the pairs that it separates.
DELTARULE_INLINE void add_own_chunk(const Token* tokens, const Overlaps& reads,
                                    const Overlaps& erases, Floats carried, int channel,
                                    ChunkGradients& gradients) {
  const auto at = [channel](const float* row)
                      DELTARULE_INLINE_LAMBDA { return load(row + channel); };
  Floats decayed_key[kChunkTokens];
  Floats as_later[kChunkTokens];
  Floats before = broadcast(1);
  DELTARULE_UNROLL
  for (int late = 0; late < kChunkTokens; ++late) {
    const Token& token = tokens[late];
    before *= at(token.decay);
    Floats d_query = before * at(gradients.query[late]);
    Floats d_erase = -before * at(gradients.erase[late]);
    DELTARULE_UNROLL
    for (int early = 0; early < late; ++early) {
      decayed_key[early] *= at(token.decay);
      d_query += reads[late][early] * decayed_key[early];
      d_erase -= erases[late][early] * decayed_key[early];
    }
    decayed_key[late] = at(token.key);
    as_later[late] = at(token.query) * d_query + at(token.erase) * d_erase;
    store(gradients.query[late] + channel, d_query + reads[late][late] * at(token.key));
    store(gradients.erase[late] + channel, d_erase);
  }
  Floats leaving[kChunkTokens] = {before * carried};  // from before each token, past the end
  DELTARULE_UNROLL
  for (int token = 1; token < kChunkTokens; ++token) {
    leaving[token] = leaving[token - 1] + decayed_key[token - 1] * at(gradients.key[token - 1]);
  }

  Floats near_key[kChunkTokens] = {};
  Floats after = broadcast(1);
  Floats from_here{};
  DELTARULE_UNROLL
  for (int late = kChunkTokens - 1; late >= 0; --late) {
    const Token& token = tokens[late];
    from_here += as_later[late] - at(token.key) * near_key[late];
    store(gradients.log_decay[late] + channel, from_here + leaving[late]);
    store(gradients.key[late] + channel,
          after * at(gradients.key[late]) + near_key[late] + reads[late][late] * at(token.query));
    after *= at(token.decay);
    DELTARULE_UNROLL
    for (int early = 0; early < late; ++early) {
      near_key[early] = (near_key[early] + reads[late][early] * at(token.query) -
                         erases[late][early] * at(token.erase)) *
                        at(token.decay);
    }
  }
}

}  // namespace

int advance_turns(const KeyStrips& shape) {
  return shape.values / kLanes * ceil_div(shape.keys, kTileColumns);
}

void advance_state(const KeyStrips& shape, const Chunk& chunk, const float* before, float* after,
                   float* update, Lookahead& lookahead) {
  for (int value = 0; value < shape.values; value += kLanes) {
    ChunkVectors solved;
    sum_over_keys(shape, chunk.tokens[0].erase, before, value, solved);
    DELTARULE_UNROLL
    for (int late = 0; late < kChunkTokens; ++late) {
      solved[late] = load(chunk.tokens[late].value + value) - solved[late];
      DELTARULE_UNROLL
      for (int early = 0; early < late; ++early) {
        solved[late] -= chunk.overlaps[Chunk::erase_overlap(late, early)] * solved[early];
      }
      store(update + int64_t{late} * shape.values + value, solved[late]);
    }
    for (int key = 0; key < shape.keys; key += kTileColumns) {
      lookahead.take_turn();
      for (int row = value; row < value + kLanes; row += kTileRows) {
        Tile<> tile = load_tile(before + shape.offset(key, row));
        advance_tile(shape, chunk, update, key, row, tile);
        store_tile(tile, after + shape.offset(key, row));
      }
    }
  }
}

void replay_states(const KeyStrips& shape, const Replay* replays, int chunks, const float* update,
                   const float* first, float* later) {
  for (int key = 0; key < shape.keys; key += kTileColumns) {
    for (int value = 0; value < shape.values; value += kTileRows) {
      const int64_t corner = shape.offset(key, value);
      Tile<> tile = load_tile(first + corner);
      for (int64_t index = 0; index < chunks; ++index) {
        advance_tile(shape, replays[index].chunk, update + index * kChunkTokens * shape.values, key,
                     value, tile);
        store_tile(tile, later + index * shape.floats() + corner);
      }
    }
  }
}

void find_value_gradients(const KeyStrips& shape, const Chunk& chunk, const float* adjoint,
                          ChunkGradients& gradients) {
  for (int value = 0; value < shape.values; value += kLanes) {
    ChunkVectors solved;
    sum_over_keys(shape, chunk.tokens[0].key, adjoint, value, solved);
    DELTARULE_UNROLL
    for (int early = kChunkTokens - 1; early >= 0; --early) {
      DELTARULE_UNROLL
      for (int late = kChunkTokens - 1; late >= early; --late) {
        solved[early] +=
            chunk.overlaps[Chunk::query_overlap(late, early)] * load(gradients.out[late] + value);
        if (late > early) {
          solved[early] -= chunk.overlaps[Chunk::erase_overlap(late, early)] * solved[late];
        }
      }
      store(gradients.value[early] + value, solved[early]);
      store(gradients.negated_value[early] + value, -solved[early]);
    }
  }
}

void retreat_adjoint(const KeyStrips& shape, const Chunk& chunk, const ChunkGradients& gradients,
                     float* adjoint) {
  for (int key = 0; key < shape.keys; key += kTileColumns) {
    for (int value = 0; value < shape.values; value += kTileRows) {
      retreat_tile(chunk, gradients, key, value, adjoint + shape.offset(key, value));
    }
  }
}

int retreat_turns(const KeyStrips& shape) {
  return shape.values / kTileRows * ceil_div(shape.keys, kTileColumns);
}

void retreat_with_key_gradients(const KeyStrips& shape, const Replay& replay, const float* update,
                                const float* state, ChunkGradients& gradients, float* adjoint,
                                Lookahead& lookahead) {
  Overlaps reads, erases;
  overlaps_with_update(gradients.out, update, shape.values, reads);
  overlaps_with_update(gradients.value, update, shape.values, erases);
  for (int key = 0; key < shape.keys; key += kTileColumns) {
    sum_over_values(shape, gradients.out[0], kRowFloats, state, key, gradients.query);
    sum_over_values(shape, gradients.value[0], kRowFloats, state, key, gradients.erase);
    sum_over_values(shape, update, shape.values, adjoint, key, gradients.key);
    Floats carried[kTileVectors] = {};
    for (int value = 0; value < shape.values; value += kTileRows) {
      lookahead.take_turn();
      const int64_t corner = shape.offset(key, value);
      DELTARULE_UNROLL
      for (int64_t vector = 0; vector < kTileRows * kTileVectors; ++vector) {
        const int64_t offset = corner + vector * kLanes;
        carried[vector % kTileVectors] += load(state + offset) * load(adjoint + offset);
      }
      retreat_tile(replay.chunk, gradients, key, value, adjoint + corner);
    }
    for (int vector = 0; vector < smaller(kTileVectors, (shape.keys - key) / kLanes); ++vector) {
      add_own_chunk(replay.tokens, reads, erases, carried[vector], key + vector * kLanes,
                    gradients);
    }
  }
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
