// What a chunk of tokens needs besides the state. With S the state before the chunk:
//
//     U = value - erase S - erase_overlap U      by forward substitution
//     O = query S + query_overlap U
//     S = decay S + key^T U
//
// Decays are only ever multiplied, never divided or taken as differences of logs, so a decay of
// zero, or a huge one beside tiny ones, needs no special case.
#pragma once

#include "cpu/tokens.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

struct alignas(kCacheLine) Chunk {
  float erase[kChunkTokens][kRowFloats];  // decayed from the start of the chunk to the token
  float query[kChunkTokens][kRowFloats];  // likewise
  float key[kChunkTokens][kRowFloats];    // decayed from the token to the end of the chunk
  float decay[kRowFloats];                // over the whole chunk
  float overlaps[kChunkTokens * kChunkTokens];
  bool grows;  // some decay exceeds 1, so that products of decays could overflow

  // Where `overlaps` keeps a token's product with an earlier key, decayed over the gap.
  static constexpr int query_overlap(int token, int earlier) {  // earlier <= token
    return token * kChunkTokens + earlier;
  }
  static constexpr int erase_overlap(int token, int earlier) {  // earlier < token
    return earlier * kChunkTokens + token;
  }
};

// `keys` is a multiple of kPadding.
void prepare_chunk(const Token* tokens, int keys, Chunk& chunk);

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
