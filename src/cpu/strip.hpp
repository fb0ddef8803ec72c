// A chunk's three passes over one strip of the state: every key, for a register tile of columns.
// The strip stays in the L1 cache from the first pass to the last.
#pragma once

#include "cpu/chunk.hpp"
#include "cpu/prefetch.hpp"
#include "cpu/simd/tile.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

struct Strip {
  float* state;  // [keys][kTileColumns]
  int keys;
  const float* next;  // the strip to fetch meanwhile
};

// The calls of Prefetcher::take_turn that one strip makes.
int prefetch_turns(int keys);

// Turns the values into U, and finds the outputs.
void read_strip(const Chunk& chunk, Strip strip, Prefetcher& prefetcher, ValueTile& updates,
                ValueTile& outputs);
void write_strip(const Chunk& chunk, Strip strip, Prefetcher& prefetcher, const ValueTile& updates);

// With bf16 inputs and scalar gates, q and k are exact in bf16. Some chips then read the state
// twice as fast from a copy rounded to bf16, while the state itself stays fp32.
struct alignas(kCacheLine) PairedChunk {
  float key[kChunkTokens][kRowFloats / 2];
  float query[kChunkTokens][kRowFloats / 2];
  float state[DELTARULE_MAX_HEAD_DIM / 2][kTileColumns];
};

#ifdef __AVX512F__
void pair_chunk(const Chunk& chunk, int keys, PairedChunk& paired);
void read_strip_in_pairs(const Chunk& chunk, PairedChunk& paired, Strip strip,
                         Prefetcher& prefetcher, ValueTile& updates, ValueTile& outputs);
#endif

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
