// One chunk's arithmetic, forward and backward, in the terms of cpu/chunk.hpp:
//
//     dR = query_overlap^T dO + key dS - erase_overlap^T dR      by backward substitution
//     dS = decay dS + query^T dO - erase^T dR
#pragma once

#include "cpu/chunk.hpp"
#include "cpu/simd/tile.hpp"
#include "cpu/state.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

using ChunkRows = float[kChunkTokens][kRowFloats];

// Padded sizes. A state is kept as [key, value], and transposed for the sums over values.
struct StateShape {
  int keys;
  int values;

  explicit StateShape(const Problem& problem)
      : keys(round_up(problem.key_dim, kPadding)),
        values(round_up(problem.value_dim, kTileColumns)) {}

  // The spare line spreads a strip of columns over the cache's sets.
  [[nodiscard]] int64_t pitch() const { return values + kCacheLine / 4; }
  [[nodiscard]] int64_t transposed_pitch() const {
    return round_up(keys, kTileColumns) + kCacheLine / 4;
  }
  [[nodiscard]] int64_t floats() const { return keys * pitch(); }
  [[nodiscard]] int64_t transposed_floats() const { return values * transposed_pitch(); }
  [[nodiscard]] StateBlock block(float* state) const {
    return {.data = state, .row_stride = pitch()};
  }

  void transpose(float* state, float* transposed) const {
    copy_state(block(state),
               {.data = transposed, .row_stride = transposed_pitch(), .layout = DELTARULE_STATE_VK},
               keys, values);
  }
};

// A chunk as the forward left it.
struct alignas(kCacheLine) Replay {
  Token tokens[kChunkTokens];
  Chunk chunk;
  ChunkRows update;  // U
};

// The gradients of a chunk's Token fields, given d_out. `log_decay` stands for `decay`.
struct alignas(kCacheLine) ChunkGradients {
  ChunkRows out;
  ChunkRows value;  // dR
  ChunkRows query, key, erase, log_decay;
};

// Finds U, and moves `state` past the chunk.
void advance_state(const StateShape& shape, Replay& replay, float* state);

// From the transposed state before a chunk whose U is known, to the one after it.
void replay_transposed(const StateShape& shape, const Replay& replay, const float* before,
                       float* after);

// Finds dR, and moves `adjoint` back to before the chunk.
void retreat_adjoint(const StateShape& shape, const Chunk& chunk, ChunkGradients& gradients,
                     float* adjoint);

// Takes the state before the chunk and the adjoint after it, both transposed.
void find_key_gradients(const StateShape& shape, const Replay& replay, const float* state,
                        const float* adjoint, ChunkGradients& gradients);

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
