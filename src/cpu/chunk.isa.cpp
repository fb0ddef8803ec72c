// Scalar gates commute with the products, so they go into the scales and the overlaps, and the
// rows stay as they came. Per-channel gates go into the rows.
#include "cpu/chunk.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

constexpr int kPairs = kChunkTokens * kChunkTokens;

// Takes one key's product with each later token. With per-channel gates, the key decays on the way
// and is left as it reaches the end of the chunk.
template <bool kChannelGates, int kEarlier = 0>
DELTARULE_INLINE void multiply_keys(Token* tokens, int keys, Floats* products) {
  Floats with_query[kChunkTokens] = {};
  Floats with_erase[kChunkTokens] = {};
  for (int64_t channel = 0; channel < keys; channel += kLanes) {
    Floats key = load(tokens[kEarlier].key + channel);
    DELTARULE_UNROLL
    for (int index = kEarlier; index < kChunkTokens; ++index) {
      const Token& token = tokens[index];
      if (index > kEarlier) {
        if constexpr (kChannelGates) {
          key *= load(token.decay + channel);
        }
        const float* erase = kChannelGates ? token.erase : token.key;
        with_erase[index] = multiply_add(key, load(erase + channel), with_erase[index]);
      }
      with_query[index] = multiply_add(key, load(token.query + channel), with_query[index]);
    }
    if constexpr (kChannelGates) {
      store(tokens[kEarlier].key + channel, key);
    }
  }
  DELTARULE_UNROLL
  for (int token = kEarlier; token < kChunkTokens; ++token) {
    if (token > kEarlier) {
      products[Chunk::erase_overlap(token, kEarlier)] = with_erase[token];
    }
    products[Chunk::query_overlap(token, kEarlier)] = with_query[token];
  }
  if constexpr (kEarlier + 1 < kChunkTokens) {
    multiply_keys<kChannelGates, kEarlier + 1>(tokens, keys, products);
  }
}

template <bool kChannelGates>
void find_overlaps(Token* tokens, int keys, float* overlaps) {
  Floats products[kPairs];
  multiply_keys<kChannelGates>(tokens, keys, products);
  for (int pair = 0; pair < kPairs; pair += kLanes) {
    store(overlaps + pair, row_sums(products + pair));
  }
}

float largest_key(const Chunk& chunk, int keys, const float* scales) {
  Floats most{};
  for (int token = 0; token < kChunkTokens; ++token) {
    most = at_least(most, scales[token] * largest_magnitudes(chunk.tokens[token].key, keys));
  }
  return largest(most);
}

void decay_rows_from_start(int keys, Chunk& chunk) {
  Floats weakest{};
  for (int64_t channel = 0; channel < keys; channel += kLanes) {
    Floats decay = broadcast(1.0F);
    DELTARULE_UNROLL
    for (Token& token : chunk.tokens) {
      const Floats token_decay = load(token.decay + channel);
      weakest = at_least(weakest, token_decay);
      decay *= token_decay;
      store(token.erase + channel, decay * load(token.erase + channel));
      store(token.query + channel, decay * load(token.query + channel));
    }
    store(chunk.decay + channel, decay);
  }
  chunk.grows = largest(weakest) > 1.0F;
}

void apply_scalar_factors(const TokenScalars& decays, int keys, Chunk& chunk) {
  const RowFactors& factors = chunk.factors;
  const auto scale_overlap = [&](int pair, float factor) {
    chunk.overlaps[pair] = chunk.ungated_overlaps[pair] * factor;
  };
  float decay = 1;
  float carried[kChunkTokens];  // each earlier key's factor, decayed to the token
  bool grows = false;
  DELTARULE_UNROLL
  for (int token = 0; token < kChunkTokens; ++token) {
    const float token_decay = decays.at[token];
    const float query = factors.query.at[token];
    const float erase = chunk.betas.at[token] * factors.key.at[token];
    DELTARULE_UNROLL
    for (int earlier = 0; earlier < token; ++earlier) {
      carried[earlier] *= token_decay;
      scale_overlap(Chunk::erase_overlap(token, earlier), erase * carried[earlier]);
      scale_overlap(Chunk::query_overlap(token, earlier), query * carried[earlier]);
    }
    carried[token] = factors.key.at[token];
    scale_overlap(Chunk::query_overlap(token, token), query * carried[token]);
    decay *= token_decay;
    grows = grows || token_decay > 1.0F;
    chunk.erase.scales[token] = erase * decay;
    chunk.query.scales[token] = query * decay;
  }
  DELTARULE_UNROLL
  for (int token = 0; token < kChunkTokens; ++token) {
    chunk.key.scales[token] = carried[token];
  }
  fill(chunk.decay, keys, decay);
  chunk.grows = grows;
}

}  // namespace

void fold_decays(int keys, Chunk& chunk) {
  find_overlaps<true>(chunk.tokens, keys, chunk.overlaps);
  decay_rows_from_start(keys, chunk);
}

void prepare_chunk(const Problem& problem, const TokenStream& stream, int64_t first,
                   bool follows_sibling, Chunk& chunk) {
  const int keys = round_up(problem.key_dim, kPadding);
  const bool limited = problem.state_limit > 0;
  chunk.query.rows = chunk.tokens[0].query;
  chunk.key.rows = chunk.tokens[0].key;
  stream.read_betas(first, kChunkTokens, chunk.betas);
  if (problem.variant == Variant::kScalar) {
    TokenScalars decays;
    stream.read_scalar_decays(first, kChunkTokens, decays);
    if (!follows_sibling) {
      stream.read_unscaled(first, chunk.tokens, chunk.factors);
      chunk.erase.rows = chunk.key.rows;
      chunk.largest_key = limited ? largest_key(chunk, keys, chunk.factors.key.at) : 0;
      find_overlaps<false>(chunk.tokens, keys, chunk.ungated_overlaps);
    }
    apply_scalar_factors(decays, keys, chunk);
    return;
  }
  stream.read_key_side(first, kChunkTokens, chunk.betas, chunk.tokens);
  chunk.erase.rows = chunk.tokens[0].erase;
  for (int token = 0; token < kChunkTokens; ++token) {
    chunk.erase.scales[token] = chunk.query.scales[token] = chunk.key.scales[token] = 1;
  }
  chunk.largest_key = limited ? largest_key(chunk, keys, chunk.key.scales) : 0;
  fold_decays(keys, chunk);
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
