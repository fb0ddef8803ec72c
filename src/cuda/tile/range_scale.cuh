// Powers of two that bring fp32 values into fp16's range, on their way to the tensor cores.
#pragma once

#include <type_traits>

#include "cuda/tile/fragments.cuh"

namespace deltarule::detail::gpu {

struct RangeScale {
  static constexpr float kLeastPeak = 0x1p-100F;

  float down = 1;
  float up = 1;

  // Takes `largest` to [2^14, 2^15).
  static __device__ __forceinline__ RangeScale fitting(float largest) {
    constexpr uint32_t kExponent = 0x7f800000U;
    constexpr uint32_t kInverseExponents = 0x7f000000U;  // those of x and 1 / x add up to this
    const uint32_t power = __float_as_uint(fmaxf(largest, kLeastPeak) * 0x1p-14F) & kExponent;
    return {__uint_as_float(kInverseExponents - power), __uint_as_float(power)};
  }

  // A product's sum must take the scale of its operand. With this as that operand's least peak, a
  // sum that this scale fits stays within fp32.
  [[nodiscard]] __device__ __forceinline__ float least_addend() const { return up * 0x1p-80F; }
};

// Whether a warp's fp16 operands are finite and not all close to zero. A sum of their products, two
// by two, shows both.
template <int kSteps>
__device__ __forceinline__ bool is_in_range(const LeftFragment<Half> (&operands)[kSteps]) {
  __half2 sums[2] = {};
#pragma unroll
  for (int index = 0; index < 2 * kSteps; ++index) {
    const LeftFragment<Half>& fragment = operands[index / 2];
    sums[index % 2] = __hfma2(as_pair<Half>(fragment[index % 2]),
                              as_pair<Half>(fragment[2 + index % 2]), sums[index % 2]);
  }
  const float2 pair = __half22float2(__hadd2(sums[0], sums[1]));
  const float size = fabsf(pair.x) + fabsf(pair.y);
  return (__any_sync(kFullWarp, size > 0) & __all_sync(kFullWarp, size < 0x1p17F)) != 0;
}

// Makes left operands of `entry(number)`.
template <typename Element, int kSteps, typename Entry>
__device__ __forceinline__ void round_entries(LeftFragment<Element> (&operands)[kSteps],
                                              const Entry& entry, float factor = 1) {
#pragma unroll
  for (int pair = 0; pair < 4 * kSteps; ++pair) {
    operands[pair / 4][pair % 4] =
        pack<Element>(factor * entry(2 * pair), factor * entry(2 * pair + 1));
  }
}

// The same by a whole warp, with the scale that takes the largest entry to the top of the range.
template <int kSteps, typename Entry>
__device__ __forceinline__ RangeScale round_scaled(LeftFragment<Half> (&operands)[kSteps],
                                                   const Entry& entry, float least_peak) {
  float peak = least_peak;
#pragma unroll
  for (int index = 0; index < 8 * kSteps; ++index) {
    peak = fmaxf(peak, fabsf(entry(index)));
  }
  const RangeScale scale =
      RangeScale::fitting(__uint_as_float(__reduce_max_sync(kFullWarp, __float_as_uint(peak))));
  round_entries(operands, entry, scale.down);
  return scale;
}

// Scales only fp16 operands that would leave its range. That depends on these entries alone, so
// that a resumed sequence gets the same bits.
template <typename Element, int kSteps, typename Entry>
__device__ __forceinline__ RangeScale round_into_range(LeftFragment<Element> (&operands)[kSteps],
                                                       const Entry& entry, float least_peak = 0) {
  round_entries(operands, entry);
  if constexpr (std::is_same_v<Element, Half>) {
    if (!is_in_range(operands)) [[unlikely]] {
      return round_scaled(operands, entry, least_peak);
    }
  }
  return {};
}

// `factor` is a scale's, and so nearly always 1.
template <typename Matrix>
__device__ __forceinline__ void rescale(Matrix& matrix, float factor) {
  if (factor != 1.0F) [[unlikely]] {
    matrix *= factor;
  }
}

}  // namespace deltarule::detail::gpu
