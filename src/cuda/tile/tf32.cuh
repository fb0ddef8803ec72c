// Products of fp32 fragments on tensor cores: in TF32, or split for fp32 accuracy.
//
// A lane of group g = lane / 4 gives two of the eight summed positions, the same two on both sides:
// for rows g and g + 8 on the left, and for column g on the right. Which two is the caller's
// choice, so an accumulator can feed the next product as it stands.
#pragma once

#include <cstdint>

#include "cuda/ptx/mma.cuh"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu {

// Tensor cores truncate an fp32 operand, which shrinks it by this factor on average.
inline constexpr float kTf32Shrinkage = 1.000345F;

// Makes that truncation round to nearest. It may turn a NaN into zero.
__device__ __forceinline__ float rounding_to_tf32(float x) {
  return __uint_as_float(__float_as_uint(x) + 0x1000U);
}

__device__ __forceinline__ float truncate_to_tf32(float x) {
  return __uint_as_float(__float_as_uint(x) & 0xffffe000U);
}

// Split, x y = high(x) high(y) + x low(y) + low(x) y. The last two terms need only 8 bits each, so
// one bf16 product of twice the depth forms both: two instructions where 3xTF32 takes three.
template <bool kSplit>
struct LeftOperand {
  uint32_t high[4];
  uint32_t correction[4];

  LeftOperand() = default;

  // In an accumulator's order: both positions of row g, then both of row g + 8.
  __device__ __forceinline__ explicit LeftOperand(const float (&x)[4]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float first = x[2 * row];
      const float second = x[2 * row + 1];
      const float first_high = kSplit ? truncate_to_tf32(rounding_to_tf32(first)) : first;
      const float second_high = kSplit ? truncate_to_tf32(rounding_to_tf32(second)) : second;
      high[row] = __float_as_uint(first_high);
      high[2 + row] = __float_as_uint(second_high);
      if constexpr (kSplit) {
        correction[row] = pack<Bf16>(first, second);
        correction[2 + row] = pack<Bf16>(first - first_high, second - second_high);
      }
    }
  }
};

template <bool kSplit>
struct RightOperand {
  uint32_t high[2];
  uint32_t correction[2];

  RightOperand() = default;

  __device__ __forceinline__ RightOperand(float first, float second) {
    high[0] = __float_as_uint(first);
    high[1] = __float_as_uint(second);
    if constexpr (kSplit) {
      correction[0] =
          pack<Bf16>(first - truncate_to_tf32(first), second - truncate_to_tf32(second));
      correction[1] = pack<Bf16>(first, second);
    }
  }
};

template <bool kSplit>
__device__ __forceinline__ void multiply_add(float (&sum)[4], const LeftOperand<kSplit>& left,
                                             const RightOperand<kSplit>& right) {
  ptx::mma_16x8x8_tf32(sum, left.high, right.high[0], right.high[1]);
  if constexpr (kSplit) {
    ptx::mma_16x8x16<Bf16>(sum, left.correction, right.correction[0], right.correction[1]);
  }
}

// Three TF32 products, which keep 21 bits where `multiply_add` keeps 19. The three sums may be one.
// The operands are in the instruction's own order.
__device__ __forceinline__ void multiply_add_finely(float (&whole)[4], float (&left_lost)[4],
                                                    float (&right_lost)[4], const uint32_t (&a)[4],
                                                    uint32_t b0, uint32_t b1) {
  const auto lost = [](uint32_t bits) {
    return __float_as_uint(__uint_as_float(bits) - truncate_to_tf32(__uint_as_float(bits)));
  };
  ptx::mma_16x8x8_tf32(left_lost, {lost(a[0]), lost(a[1]), lost(a[2]), lost(a[3])}, b0, b1);
  ptx::mma_16x8x8_tf32(right_lost, a, lost(b0), lost(b1));
  ptx::mma_16x8x8_tf32(whole, a, b0, b1);
}

}  // namespace deltarule::detail::gpu
