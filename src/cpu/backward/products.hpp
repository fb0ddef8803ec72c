// One chunk's arithmetic, forward and backward, in the terms of cpu/chunk.hpp:
//
//     dR = query_overlap^T dO + key dS - erase_overlap^T dR      by backward substitution
//     dS = decay dS + query^T dO - erase^T dR
#pragma once

#include "cpu/backward/key_strips.hpp"
#include "cpu/backward/lookahead.hpp"
#include "cpu/chunk.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

using ChunkRows = float[kChunkTokens][kRowFloats];

// A chunk as the forward left it.
struct alignas(kCacheLine) Replay {
  Token tokens[kChunkTokens];
  Chunk chunk;
};

// The gradients of a chunk's Token fields, given d_out. `log_decay` stands for `decay`.
struct alignas(kCacheLine) ChunkGradients {
  ChunkRows out;
  ChunkRows value, negated_value;  // dR
  ChunkRows query, key, erase, log_decay;
};

// Below, `update` is U in rows of `shape.values`, and a *_turns function counts the turns that
// the one before it gives to the lookahead.

// Finds U and the state after the chunk. The two states may be one.
void advance_state(const KeyStrips& shape, const Chunk& chunk, const float* before, float* after,
                   float* update, Lookahead& lookahead);
int advance_turns(const KeyStrips& shape);

// The state after each of some chunks whose U is known, one after the other in `later`.
void replay_states(const KeyStrips& shape, const Replay* replays, int chunks, const float* update,
                   const float* first, float* later);

// Finds dR from the adjoint after the chunk.
void find_value_gradients(const KeyStrips& shape, const Chunk& chunk, const float* adjoint,
                          ChunkGradients& gradients);

// Given dR, moves `adjoint` back to before the chunk.
void retreat_adjoint(const KeyStrips& shape, const Chunk& chunk, const ChunkGradients& gradients,
                     float* adjoint);

// The same, and finds the remaining gradients on the way. `state` is the one before the chunk.
void retreat_with_key_gradients(const KeyStrips& shape, const Replay& replay, const float* update,
                                const float* state, ChunkGradients& gradients, float* adjoint,
                                Lookahead& lookahead);
int retreat_turns(const KeyStrips& shape);

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
