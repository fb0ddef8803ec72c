// A grid with a row of blocks for each sequence, and a few more rows that zero uncovered outputs.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/tile/skipped_rows.cuh"

namespace deltarule::detail::gpu {

// A prefill beside the kernel zeroes those outputs itself, and leaves one row to wait for it.
inline dim3 sequence_grid(const Problem& problem, int64_t blocks_per_sequence,
                          int64_t longest = INT64_MAX) {
  constexpr int64_t kAxisLimit = 65535;
  constexpr int64_t kTokensPerZeroingRow = 1024;
  const int64_t zeroing_row_limit = longest == INT64_MAX ? 8 : 1;
  const int64_t zeroing_rows =
      problem.cu_seqlens.present()
          ? std::min(1 + problem.tokens / kTokensPerZeroingRow, zeroing_row_limit)
          : 0;
  const int64_t rows = problem.sequences + zeroing_rows;
  const int64_t layers = ceil_div(rows, kAxisLimit);
  return {static_cast<unsigned>(blocks_per_sequence), static_cast<unsigned>(ceil_div(rows, layers)),
          static_cast<unsigned>(layers)};
}

__device__ __forceinline__ int64_t sequence_of_block() {
  return int64_t{blockIdx.z} * gridDim.y + blockIdx.y;
}

// The call's prefill starts only once all earlier work is complete, and takes other sequences, so
// there is then nothing to wait for.
__device__ __forceinline__ void wait_unless_beside_prefill(int64_t longest) {
  if (longest == INT64_MAX) {
    ptx::wait_for_prior_grid();
  }
}

// The work of the blocks past the last sequence. They always wait, so that the end of this kernel
// implies the end of the one before.
__device__ __forceinline__ void zero_uncovered_share(const Problem& problem,
                                                     int64_t longest = INT64_MAX) {
  if (!problem.cu_seqlens.present()) {
    return;
  }
  ptx::wait_for_prior_grid();
  if (longest < INT64_MAX) {
    return;
  }
  const int64_t warps = blockDim.x / 32;
  const int64_t block = (sequence_of_block() - problem.sequences) * gridDim.x + blockIdx.x;
  const int64_t blocks = (int64_t{gridDim.z} * gridDim.y - problem.sequences) * gridDim.x;
  zero_uncovered_output(problem, block * warps + threadIdx.x / 32, blocks * warps);
}

// Reports a skipped sequence's faults and zeroes one head of its output, with the whole block.
__device__ __forceinline__ void skip_head(const Problem& problem, const Sequence& sequence,
                                          int head) {
  if (threadIdx.x == 0) {
    report_faults(problem, sequence.faults);
  }
  zero_output(problem, sequence.batch, sequence.first_row, sequence.first_row + sequence.length,
              head, threadIdx.x / 32, blockDim.x / 32);
}

}  // namespace deltarule::detail::gpu
