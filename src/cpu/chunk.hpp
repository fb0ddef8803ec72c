// What a chunk of tokens needs besides the state. With S the state before the chunk:
//
//     U = value - erase S - erase_overlap U      by forward substitution
//     O = query S + query_overlap U
//     S = decay S + key^T U
//
// `erase` and `query` decay from the start of the chunk to their token, and `key` from its token
// to the end. Decays are only ever multiplied, never divided or taken as differences of logs, so a
// decay of zero, or a huge one beside tiny ones, needs no special case.
#pragma once

#include "cpu/tokens.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

inline constexpr int64_t kTokenFloats = sizeof(Token) / sizeof(float);

// A matrix with a row for each token: row t is scales[t] times the floats at t * kTokenFloats.
struct ScaledRows {
  const float* rows;
  float scales[kChunkTokens];
};

struct alignas(kCacheLine) Chunk {
  Token tokens[kChunkTokens];  // the storage of the three matrices
  float decay[kRowFloats];     // over the whole chunk
  float overlaps[kChunkTokens * kChunkTokens];
  // With scalar gates, these two and `tokens` serve every value head of one q/k head.
  float ungated_overlaps[kChunkTokens * kChunkTokens];
  RowFactors factors;
  TokenScalars betas;
  ScaledRows erase, query, key;
  float largest_key;  // of any channel before decay; found only under a state limit
  bool grows;         // some decay exceeds 1, so that products of decays could overflow

  // Where `overlaps` keeps a token's product with an earlier key, decayed over the gap.
  static constexpr int query_overlap(int token, int earlier) {  // earlier <= token
    return token * kChunkTokens + earlier;
  }
  static constexpr int erase_overlap(int token, int earlier) {  // earlier < token
    return earlier * kChunkTokens + token;
  }
};

// For `chunk.tokens` as TokenStream::read leaves them: finds the overlaps, and decays the rows.
void fold_decays(int keys, Chunk& chunk);

// The chunk that starts at position `first` of the stream. `follows_sibling` says that `chunk` was
// last prepared for the same tokens of the same q/k head.
void prepare_chunk(const Problem& problem, const TokenStream& stream, int64_t first,
                   bool follows_sibling, Chunk& chunk);

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
