// Conversions between fp32 and the types in memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "deltarule/deltarule.h"

namespace deltarule::detail::gpu {

using Bf16 = __nv_bfloat16;
using Half = __half;

template <typename Element>
inline constexpr bool kIsFloat = std::is_same_v<Element, float>;

// Calls body(float{}), body(Bf16{}) or body(Half{}), so that no branch lies among its loads.
template <typename Body>
__device__ __forceinline__ void with_element(int dtype, const Body& body) {
  if (dtype == DELTARULE_F32) {
    body(float{});
  } else if (dtype == DELTARULE_BF16) {
    body(Bf16{});
  } else {
    body(Half{});
  }
}

__device__ __forceinline__ float load_element(const void* data, int dtype, int64_t index) {
  if (dtype == DELTARULE_F32) {
    return static_cast<const float*>(data)[index];
  }
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return dtype == DELTARULE_BF16 ? __uint_as_float(uint32_t{bits} << 16U)
                                 : __half2float(__ushort_as_half(bits));
}

__device__ __forceinline__ void store_element(void* data, int dtype, int64_t index, float value) {
  if (dtype == DELTARULE_F32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == DELTARULE_BF16) {
    static_cast<Bf16*>(data)[index] = __float2bfloat16_rn(value);
  } else {
    static_cast<Half*>(data)[index] = __float2half_rn(value);
  }
}

template <typename Element>
using PairOf = std::conditional_t<std::is_same_v<Element, Half>, __half2, __nv_bfloat162>;

template <typename Pair>
__device__ __forceinline__ uint32_t pair_bits(Pair pair) {
  return *reinterpret_cast<const uint32_t*>(&pair);
}

template <typename Element>
__device__ __forceinline__ PairOf<Element> as_pair(uint32_t bits) {
  return *reinterpret_cast<const PairOf<Element>*>(&bits);
}

// Two 16-bit elements in one register, `low` first in memory.
template <typename Element>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<Element, Half>) {
    return pair_bits(__floats2half2_rn(low, high));
  } else {
    return pair_bits(__floats2bfloat162_rn(low, high));
  }
}

template <typename Element>
__device__ __forceinline__ float2 unpack(uint32_t bits) {
  if constexpr (std::is_same_v<Element, Half>) {
    return __half22float2(as_pair<Half>(bits));
  } else {
    return make_float2(__uint_as_float(bits << 16U), __uint_as_float(bits & 0xffff0000U));
  }
}

// Two neighbouring elements, as memory holds them.
template <typename Element>
using PairIn = std::conditional_t<kIsFloat<Element>, float2, uint32_t>;

template <typename Element>
__device__ __forceinline__ float2 widen_pair(PairIn<Element> pair) {
  if constexpr (kIsFloat<Element>) {
    return pair;
  } else {
    return unpack<Element>(pair);
  }
}

template <typename Element>
__device__ __forceinline__ PairIn<Element> narrow_pair(float first, float second) {
  if constexpr (kIsFloat<Element>) {
    return {first, second};
  } else {
    return pack<Element>(first, second);
  }
}

__device__ __forceinline__ uint32_t multiply_bf16(uint32_t left, uint32_t right) {
  return pair_bits(__hmul2(as_pair<Bf16>(left), as_pair<Bf16>(right)));
}

}  // namespace deltarule::detail::gpu
