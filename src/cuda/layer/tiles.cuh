// Numbers the tiles of rows that a convolution's blocks take. The problem is screened or has no
// indices.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"
#include "cuda/tile/lanes.cuh"

namespace deltarule::detail::gpu {

inline constexpr int kTileRows = 32;

// In a packed batch, sequence n's tiles are numbered from first_row / kTileRows + n on.
__device__ __forceinline__ int first_tile(const Problem& problem, int sequence) {
  return problem.screened[sequence].first_row / kTileRows + sequence;
}

inline int64_t count_tiles(const Problem& problem) {
  return problem.cu_seqlens.present()
             ? problem.tokens / kTileRows + problem.sequences
             : ceil_div<int64_t>(problem.tokens, kTileRows) * problem.sequences;
}

struct RowTile {
  int sequence;
  int number;  // within it

  [[nodiscard]] __device__ __forceinline__ int64_t begin() const {
    return int64_t{number} * kTileRows;
  }
  // An empty sequence has one tile, which passes its history on.
  [[nodiscard]] __device__ __forceinline__ bool exists_in(const Sequence& own) const {
    return !own.skipped && (number == 0 || (number > 0 && begin() < own.length));
  }
};

// By a whole warp, which narrows the search 32 times in each round.
__device__ __forceinline__ RowTile find_tile(const Problem& problem, int tile, int tiles) {
  auto count = static_cast<int>(problem.sequences);
  if (!problem.cu_seqlens.present()) {
    const int each = tiles / count;
    return {tile / each, tile % each};
  }
  int first = 0;
  while (count > 1) {
    const int step = ceil_div(count, 32);
    const int probe = lane_index() * step;
    const bool passed = probe > 0 && probe < count && first_tile(problem, first + probe) <= tile;
    const int skipped = __popc(__ballot_sync(kFullWarp, passed)) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  return {first, tile - first_tile(problem, first)};
}

}  // namespace deltarule::detail::gpu
