// A chunk's scalar gates on their way into shared memory, so that no warp waits for their loads.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/row.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// Two scalars of any float type. The smallest copy is an aligned word, so each comes with the place
// of its bytes in that.
class alignas(16) StagedPair {
 public:
  // One that is not wanted reads as zero.
  __device__ __forceinline__ void fetch(int index, const Row& row, bool wanted) {
    const auto address = reinterpret_cast<uintptr_t>(row.data);
    const bool ends_word = row.dtype == DELTARULE_F32 || (address & 2U) != 0;
    const uint32_t bytes = ends_word ? 4 : 2;
    ptx::copy_async_4(ptx::shared_address(words_ + index), row.data - (address & 2U),
                      wanted && row.dtype != 0 ? bytes : 0);
    const uint32_t half = ends_word ? 0x3244 : 0x1044;
    selectors_[index] = row.dtype == DELTARULE_F32 ? 0x3210 : half;
  }

  [[nodiscard]] __device__ __forceinline__ float value(int index, int dtype) const {
    const uint32_t bits = __byte_perm(words_[index], 0, selectors_[index]);
    return dtype == DELTARULE_F16 ? unpack<Half>(bits).y : __uint_as_float(bits);
  }
  [[nodiscard]] __device__ __forceinline__ float2 values(int dtype) const {
    return {value(0, dtype), value(1, dtype)};
  }

 private:
  uint32_t words_[2];
  uint32_t selectors_[2];
};

struct StagedGates {
  // Of each lane. What it makes of them takes their place.
  union Pair {
    StagedPair raw;
    float2 ready;
  };

  Pair decays[32], betas[32];
  StagedPair rates;  // a_log and dt_bias
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
