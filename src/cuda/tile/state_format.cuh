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

// Calls body(float{}), or body(uint16_t{}) for either 16-bit type, which then share their code.
template <typename Body>
__device__ __forceinline__ void with_state_width(int dtype, const Body& body) {
  element_bytes(dtype) == 4 ? body(float{}) : body(uint16_t{});
}

template <typename Stored>
__device__ __forceinline__ float2 widen_state(PairIn<Stored> pair, int dtype) {
  if constexpr (kIsFloat<Stored>) {
    return pair;
  } else {
    return unpack_state(pair, dtype);
  }
}

// For stores. It reads the seed, so it comes after the wait for the prior grid.
class StateFormat {
 public:
  __device__ __forceinline__ StateFormat(int dtype, const uint32_t* seed)
      : dtype_(dtype), draws_(seed != nullptr), key_(draws_ ? scramble(*seed) : 0) {}
  __device__ __forceinline__ explicit StateFormat(const StateView& view)
      : StateFormat(view.dtype, view.rounding_seed) {}

  [[nodiscard]] __device__ __forceinline__ bool draws() const { return draws_; }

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
  [[nodiscard]] __device__ __forceinline__ uint2 packed(const float4& cells) const {
    return {packed(cells.x, cells.y), packed(cells.z, cells.w)};
  }
  template <typename Stored>
  [[nodiscard]] __device__ __forceinline__ PairIn<Stored> pair(float low, float high) const {
    if constexpr (kIsFloat<Stored>) {
      return make_float2(low, high);
    } else {
      return packed(low, high);
    }
  }

 private:
  int dtype_;
  bool draws_;
  uint32_t key_;
};

}  // namespace deltarule::detail::gpu
