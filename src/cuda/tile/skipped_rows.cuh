// What every forward kernel owes to rows and sequences that it does not compute.
#pragma once

#include "core/sequence.hpp"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu {

__device__ __forceinline__ void report_faults(const Problem& problem, int32_t faults) {
  if (faults != 0 && problem.faults != nullptr) {
    atomicOr(problem.faults, faults);
  }
}

// Zeroes one head's output in rows [begin, end); `warps` whole warps share the rows.
__device__ inline void zero_output(const Problem& problem, int64_t batch, int64_t begin,
                                   int64_t end, int head, int64_t warp, int64_t warps) {
#pragma unroll 1
  for (int64_t row = begin + warp; row < end; row += warps) {
    const int64_t offset = problem.out.offset(batch, row, head);
#pragma unroll 1
    for (int column = static_cast<int>(threadIdx.x % 32); column < problem.value_dim;
         column += 32) {
      store_element(problem.out.data, problem.out.dtype, offset + column, 0.0F);
    }
  }
}

// Zeroes every head's output in the rows that no sequence covers.
__device__ inline void zero_uncovered_output(const Problem& problem, int64_t warp, int64_t warps) {
  const CoveredRows covered = covered_rows(problem);
  if (covered.begin == 0 && covered.end == problem.tokens) {
    return;
  }
#pragma unroll 1
  for (int head = 0; head < problem.value_heads; ++head) {
    zero_output(problem, 0, 0, covered.begin, head, warp, warps);
    zero_output(problem, 0, covered.end, problem.tokens, head, warp, warps);
  }
}

}  // namespace deltarule::detail::gpu
