// Chooses how many ways to cut the longest sequence of a batch, and lists the pieces: first those
// of the sequences that are cut, then the whole ones. Their order does not show in any result.
#pragma once

#include "core/sequence.hpp"
#include "cuda/prefill/two_pass/workspace.hpp"
#include "cuda/tile/lanes.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

__device__ inline int32_t chunks_of(const Sequence& sequence) {
  return ceil_div(static_cast<int32_t>(sequence.length), kChunk);
}

// By one whole block.
__device__ inline void list_pieces(const Problem& problem, const Pieces& pieces) {
  static_assert(kMostWays == 32);
  __shared__ Tally tallies[kMostWays];
  __shared__ int32_t longest;
  __shared__ int32_t listed[2];  // cut pieces, and whole ones
  if (thread_index() < kMostWays) {
    tallies[thread_index()] = {};
  }
  if (thread_index() == 0) {
    longest = 1;
    listed[0] = listed[1] = 0;
  }
  for (int index = thread_index(); index < pieces.count; index += thread_count()) {
    pieces.table[index] = {};
  }
  __syncthreads();
  for (int index = thread_index(); index < problem.sequences; index += thread_count()) {
    atomicMax(&longest, chunks_of(resolve_sequence(problem, index)));
  }
  __syncthreads();

  const int32_t ways = lane_index() + 1;
  const int32_t most = ceil_div(longest, ways);
  Tally own = {};
  for (int index = warp_index(); index < problem.sequences; index += warp_count()) {
    own.add(1, chunks_of(resolve_sequence(problem, index)), most);
  }
  Tally& tally = tallies[lane_index()];
  if (own.chunks > 0) {
    atomicAdd(&tally.chunks, own.chunks);
    atomicAdd(&tally.cut_pieces, own.cut_pieces);
    atomicAdd(&tally.summaries, own.summaries);
    atomicAdd(&tally.long_pieces, own.long_pieces);
  }
  __syncthreads();

  // Positive floats order as their bits do.
  const uint32_t time = __float_as_uint(pieces.model.us(tally, most, ways));
  const int best = __ffs(__ballot_sync(kFullWarp, time == __reduce_min_sync(kFullWarp, time)));
  for (int index = thread_index(); index < problem.sequences; index += thread_count()) {
    if (const Sequence sequence = resolve_sequence(problem, index); !sequence.skipped) {
      const Cut cut(chunks_of(sequence), ceil_div(longest, best));
      const int32_t first = cut.ways > 1 ? atomicAdd(&listed[0], cut.ways)
                                         : tallies[best - 1].cut_pieces + atomicAdd(&listed[1], 1);
      for (int32_t number = 0; number < cut.ways; ++number) {
        pieces.table[first + number] = piece_of(index, number, cut.ways, cut.chunks * kChunk);
      }
    }
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
