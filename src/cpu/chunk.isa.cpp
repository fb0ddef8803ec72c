#include "cpu/chunk.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

void decay_from_start(const Token* tokens, int keys, Chunk& chunk) {
  Floats weakest{};
  for (int channel = 0; channel < keys; channel += kLanes) {
    Floats decay = broadcast(1.0F);
    DELTARULE_UNROLL
    for (int token = 0; token < kChunkTokens; ++token) {
      const Floats token_decay = load(tokens[token].decay + channel);
      weakest = at_least(weakest, token_decay);
      decay *= token_decay;
      store(chunk.erase[token] + channel, decay * load(tokens[token].erase + channel));
      store(chunk.query[token] + channel, decay * load(tokens[token].query + channel));
    }
    store(chunk.decay + channel, decay);
  }
  chunk.grows = largest(weakest) > 1.0F;
}

// Carries one key to the end of the chunk, and takes its product with each token on the way.
template <int kEarlier>
void carry_key(const Token* tokens, int keys, Chunk& chunk, Floats* products) {
  Floats with_query[kChunkTokens] = {};
  Floats with_erase[kChunkTokens] = {};
  for (int channel = 0; channel < keys; channel += kLanes) {
    Floats key = load(tokens[kEarlier].key + channel);
    DELTARULE_UNROLL
    for (int token = kEarlier; token < kChunkTokens; ++token) {
      if (token > kEarlier) {
        key *= load(tokens[token].decay + channel);
        with_erase[token] =
            multiply_add(key, load(tokens[token].erase + channel), with_erase[token]);
      }
      with_query[token] = multiply_add(key, load(tokens[token].query + channel), with_query[token]);
    }
    store(chunk.key[kEarlier] + channel, key);
  }
  DELTARULE_UNROLL
  for (int token = kEarlier; token < kChunkTokens; ++token) {
    if (token > kEarlier) {
      products[Chunk::erase_overlap(token, kEarlier)] = with_erase[token];
    }
    products[Chunk::query_overlap(token, kEarlier)] = with_query[token];
  }
  if constexpr (kEarlier + 1 < kChunkTokens) {
    carry_key<kEarlier + 1>(tokens, keys, chunk, products);
  }
}

}  // namespace

void prepare_chunk(const Token* tokens, int keys, Chunk& chunk) {
  decay_from_start(tokens, keys, chunk);
  Floats products[kChunkTokens * kChunkTokens];
  carry_key<0>(tokens, keys, chunk, products);
  for (int pair = 0; pair < kChunkTokens * kChunkTokens; pair += kLanes) {
    store(chunk.overlaps + pair, row_sums(products + pair));
  }
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
