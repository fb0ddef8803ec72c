// The two 16-bit types of a stored state, and its rounding.
#pragma once

#include <cstdint>

#include "core/rounding.hpp"
#include "core/views.hpp"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu {

__device__ __forceinline__ float2 unpack_state(uint32_t pair, int dtype) {
  return dtype == DELTARULE_F16 ? unpack<Half>(pair) : unpack<Bf16>(pair);
}

// For stores. It reads the seed, so it comes after the wait for the prior grid.
class StateFormat {
 public:
  __device__ __forceinline__ StateFormat(int dtype, const uint32_t* seed)
      : dtype_(dtype), draws_(seed != nullptr), key_(draws_ ? scramble(*seed) : 0) {}
  __device__ __forceinline__ explicit StateFormat(const StateView& view)
      : StateFormat(view.dtype, view.rounding_seed) {}

  // What to give a store that rounds to nearest.
  [[nodiscard]] __device__ __forceinline__ float rounded(float value) const {
    return draws_ ? round_stochastically(value, dtype_, key_) : value;
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t packed(float low, float high) const {
    if (draws_) {
      low = round_stochastically(low, dtype_, key_);
      high = round_stochastically(high, dtype_, key_);
    }
    return dtype_ == DELTARULE_F16 ? pack<Half>(low, high) : pack<Bf16>(low, high);
  }

 private:
  int dtype_;
  bool draws_;
  uint32_t key_;
};

}  // namespace deltarule::detail::gpu
