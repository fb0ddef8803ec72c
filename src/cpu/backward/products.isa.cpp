#include "cpu/backward/products.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

// product = rows x matrix, in one strip of columns.
template <int64_t kRowPitch = kRowFloats>
void multiply_strip(const float* rows, const float* matrix, int64_t pitch, int depth, int strip,
                    ChunkRows& product) {
  for (int first = 0; first < kChunkTokens; first += kTileRows) {
    Tile<> tile;
    tile.add_product(rows + first * kRowPitch, kRowPitch, 1, matrix + strip, pitch, depth);
    tile.for_each([&](int64_t row, int64_t column, Floats& sum) DELTARULE_INLINE_LAMBDA {
      store(product[first + row] + strip + column, sum);
    });
  }
}

// state = decay state + what add(tile, its first key) brings, in one strip of columns.
template <typename Add>
DELTARULE_INLINE void update_strip(const StateShape& shape, const float* decay, int strip,
                                   float* state, Add add) {
  const int64_t pitch = shape.pitch();
  for (int key = 0; key < shape.keys; key += kTileRows) {
    float* corner = state + key * pitch + strip;
    Tile<> tile;
    tile.for_each([&](int64_t row, int64_t column, Floats& sum) DELTARULE_INLINE_LAMBDA {
      sum = load(corner + row * pitch + column) * decay[key + row];
    });
    add(tile, key);
    tile.for_each([&](int64_t row, int64_t column, Floats& sum)
                      DELTARULE_INLINE_LAMBDA { store(corner + row * pitch + column, sum); });
  }
}

// [late, early]: the dot product of a row of `rows` with an earlier or the same row of U.
using Overlaps = float[kChunkTokens][kChunkTokens];

void overlaps_with_update(const ChunkRows& rows, const ChunkRows& update, int values,
                          Overlaps& overlaps) {
  Floats products[kChunkTokens * kChunkTokens];
  DELTARULE_UNROLL
  for (int late = 0; late < kChunkTokens; ++late) {
    Floats sums[kChunkTokens] = {};
    for (int column = 0; column < values; column += kLanes) {
      DELTARULE_UNROLL
      for (int early = 0; early <= late; ++early) {
        sums[early] += load(rows[late] + column) * load(update[early] + column);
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

void advance_state(const StateShape& shape, Replay& replay, float* state) {
  const Chunk& chunk = replay.chunk;
  for (int strip = 0; strip < shape.values; strip += kTileColumns) {
    multiply_strip<kTokenFloats>(chunk.tokens[0].erase, state, shape.pitch(), shape.keys, strip,
                                 replay.update);
    for (int column = strip; column < strip + kTileColumns; column += kLanes) {
      Floats solved[kChunkTokens];
      DELTARULE_UNROLL
      for (int late = 0; late < kChunkTokens; ++late) {
        solved[late] =
            load(replay.tokens[late].value + column) - load(replay.update[late] + column);
        DELTARULE_UNROLL
        for (int early = 0; early < late; ++early) {
          solved[late] -= chunk.overlaps[Chunk::erase_overlap(late, early)] * solved[early];
        }
        store(replay.update[late] + column, solved[late]);
      }
    }
    update_strip(shape, chunk.decay, strip, state,
                 [&](Tile<>& tile, int key) DELTARULE_INLINE_LAMBDA {
                   tile.add_product(chunk.tokens[0].key + key, 1, kTokenFloats,
                                    replay.update[0] + strip, kRowFloats, kChunkTokens);
                 });
  }
}

void replay_transposed(const StateShape& shape, const Replay& replay, const float* before,
                       float* after) {
  const int64_t pitch = shape.transposed_pitch();
  for (int value = 0; value < shape.values; value += kTileRows) {
    for (int strip = 0; strip < shape.keys; strip += kTileColumns) {
      const int64_t corner = value * pitch + strip;
      Tile<> tile;
      tile.for_each([&](int64_t row, int64_t column, Floats& sum) DELTARULE_INLINE_LAMBDA {
        sum = load(before + corner + row * pitch + column) *
              load(replay.chunk.decay + strip + column);
      });
      tile.add_product(replay.update[0] + value, 1, kRowFloats, replay.chunk.tokens[0].key + strip,
                       kTokenFloats, kChunkTokens);
      tile.for_each([&](int64_t row, int64_t column, Floats& sum) DELTARULE_INLINE_LAMBDA {
        store(after + corner + row * pitch + column, sum);
      });
    }
  }
}

void retreat_adjoint(const StateShape& shape, const Chunk& chunk, ChunkGradients& gradients,
                     float* adjoint) {
  for (int strip = 0; strip < shape.values; strip += kTileColumns) {
    multiply_strip<kTokenFloats>(chunk.tokens[0].key, adjoint, shape.pitch(), shape.keys, strip,
                                 gradients.value);
    alignas(kCacheLine) float negated[kChunkTokens][kTileColumns];
    for (int column = strip; column < strip + kTileColumns; column += kLanes) {
      Floats solved[kChunkTokens];
      DELTARULE_UNROLL
      for (int early = kChunkTokens - 1; early >= 0; --early) {
        solved[early] = load(gradients.value[early] + column);
        DELTARULE_UNROLL
        for (int late = kChunkTokens - 1; late >= early; --late) {
          solved[early] += chunk.overlaps[Chunk::query_overlap(late, early)] *
                           load(gradients.out[late] + column);
          if (late > early) {
            solved[early] -= chunk.overlaps[Chunk::erase_overlap(late, early)] * solved[late];
          }
        }
        store(gradients.value[early] + column, solved[early]);
        store(negated[early] + (column - strip), -solved[early]);
      }
    }
    update_strip(shape, chunk.decay, strip, adjoint,
                 [&](Tile<>& tile, int key) DELTARULE_INLINE_LAMBDA {
                   tile.add_product(chunk.tokens[0].query + key, 1, kTokenFloats,
                                    gradients.out[0] + strip, kRowFloats, kChunkTokens);
                   tile.add_product(chunk.tokens[0].erase + key, 1, kTokenFloats, negated[0],
                                    kTileColumns, kChunkTokens);
                 });
  }
}

void find_key_gradients(const StateShape& shape, const Replay& replay, const float* state,
                        const float* adjoint, ChunkGradients& gradients) {
  Overlaps reads, erases;
  overlaps_with_update(gradients.out, replay.update, shape.values, reads);
  overlaps_with_update(gradients.value, replay.update, shape.values, erases);
  const int64_t pitch = shape.transposed_pitch();
  for (int strip = 0; strip < shape.keys; strip += kTileColumns) {
    multiply_strip(gradients.out[0], state, pitch, shape.values, strip, gradients.query);
    multiply_strip(gradients.value[0], state, pitch, shape.values, strip, gradients.erase);
    multiply_strip(replay.update[0], adjoint, pitch, shape.values, strip, gradients.key);
    for (int channel = strip; channel < smaller(strip + kTileColumns, shape.keys);
         channel += kLanes) {
      Floats carried[4] = {};
      for (int64_t value = 0; value < shape.values; value += 4) {
        DELTARULE_UNROLL
        for (int64_t index = 0; index < 4; ++index) {
          const int64_t offset = (value + index) * pitch + channel;
          carried[index] += load(state + offset) * load(adjoint + offset);
        }
      }
      add_own_chunk(replay.tokens, reads, erases, carried[0] + carried[1] + carried[2] + carried[3],
                    channel, gradients);
    }
  }
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
