// Reports a fault, and writes the results that a skipped sequence is owed.
#pragma once

#include "core/skipped.hpp"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu {

// A whole warp stores one value to a run.
struct WarpFill {
  float value;

  __device__ __forceinline__ void operator()(const Run& run) const {
#pragma unroll 1
    for (int at = static_cast<int>(threadIdx.x % 32); at < run.count; at += 32) {
      store_element(run.data, run.dtype, run.first + at, value);
    }
  }
};

__device__ __forceinline__ void report_faults(const Problem& problem, int64_t sequence,
                                              uint32_t faults) {
  if (problem.faults != nullptr) {
    atomicOr(problem.faults, public_faults(faults));
  } else if (problem.alarm != nullptr) {
    __stwt(reinterpret_cast<uint2*>(problem.alarm),
           make_uint2(faults, static_cast<uint32_t>(sequence)));
  }
}

// One head of a skipped sequence, with the whole block.
__device__ __noinline__ inline void skip_head(const Problem& problem, Sequence sequence,
                                              int64_t index, int head) {
  if (sequence.faults != 0 && threadIdx.x == 0) {
    report_faults(problem, index, sequence.faults);
  }
  for_skipped_head(problem, sequence, index, head, {threadIdx.x / 32, blockDim.x / 32},
                   WarpFill{filler(problem, sequence.faults != 0)});
}

}  // namespace deltarule::detail::gpu
