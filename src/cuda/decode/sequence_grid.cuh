// A grid with a row of blocks for each sequence, and a few more rows that fill unclaimed outputs.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/screen/claims.cuh"

namespace deltarule::detail::gpu {

// The screening kernel fills those outputs itself. Beside a prefill, one row stays to wait for it.
inline dim3 sequence_grid(const Problem& problem, int64_t blocks_per_sequence,
                          int64_t longest = INT64_MAX) {
  constexpr int64_t kAxisLimit = 65535;
  constexpr int64_t kTokensPerFillingRow = 1024;
  constexpr int64_t kMostFillingRows = 8;
  const bool fills = problem.cu_seqlens.present() && problem.screened == nullptr;
  const int64_t waiting_rows = longest < INT64_MAX ? 1 : 0;
  const int64_t rows =
      problem.sequences +
      (fills ? std::min(1 + problem.tokens / kTokensPerFillingRow, kMostFillingRows)
             : waiting_rows);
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

// The work of the blocks past the last sequence. At least one waits, so that the end of this kernel
// implies the end of the one before. More would take the room that the next call can start in.
__device__ __noinline__ inline void fill_unclaimed_share(const Problem& problem) {
  if (!problem.cu_seqlens.present() || problem.screened != nullptr) {
    ptx::allow_next_grid();
    if (blockIdx.x == 0) {
      ptx::wait_for_prior_grid();
    }
    return;
  }
  ptx::wait_for_prior_grid();
  const int64_t warps = blockDim.x / 32;
  const int64_t block = (sequence_of_block() - problem.sequences) * gridDim.x + blockIdx.x;
  const int64_t blocks = (int64_t{gridDim.z} * gridDim.y - problem.sequences) * gridDim.x;
  const Share share{block * warps + threadIdx.x / 32, blocks * warps};
  walk_claims(
      problem,
      [&](int begin, int end, bool after_fault) {
        if (begin < end) {
          fill_output_rows(problem, begin, end, after_fault, share);
        }
      },
      [](int /*first*/, uint32_t /*overlapping*/, int /*reach*/) {});
}

}  // namespace deltarule::detail::gpu
