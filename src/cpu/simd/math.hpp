// Vector functions, accurate to a few units in the last place. NaN gives NaN.
#pragma once

#include "cpu/simd/vector.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

// Coefficients run from the highest power to the constant.
template <typename... Rest>
DELTARULE_INLINE Floats polynomial(Floats x, float highest, Rest... rest) {
  Floats result = broadcast(highest);
  ((result = multiply_add(result, x, broadcast(rest))), ...);
  return result;
}

// exp(0) is exactly 1, exp(-inf) is 0, and overflow gives inf.
DELTARULE_INLINE Floats exp(Floats x) {
  constexpr float kLog2E = 1.442695041F;
  constexpr float kLn2High = 0.693359375F;  // few enough bits that its multiples are exact
  constexpr float kLn2Low = -2.12194440e-4F;
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves a whole number in the low bits

  x = at_most(at_least(x, broadcast(-105.0F)), broadcast(89.0F));
  const Floats shifted = multiply_add(x, broadcast(kLog2E), broadcast(kRounder));
  const Floats power = shifted - kRounder;
  const Floats rest =
      multiply_add(power, broadcast(-kLn2Low), multiply_add(power, broadcast(-kLn2High), x));
  const Floats mantissa =
      polynomial(rest, 1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F);
#ifdef __AVX512F__
  return _mm512_maskz_scalef_ps(0xFFFF, mantissa, power);
#else
  // Two factors, since 2^power itself may lie outside the range of a float.
  const Bits exponents = bits_as<Bits>(shifted) - bits_as<uint32_t>(kRounder) + 2 * 127U;
  const Bits half = exponents >> 1;
  return mantissa * bits_as<Floats>(half << 23) * bits_as<Floats>((exponents - half) << 23);
#endif
}

DELTARULE_INLINE Floats sigmoid(Floats x) { return 1.0F / (1.0F + exp(-x)); }

// log(1 + exp(x)), through log(1 + y) = 2 atanh(y / (2 + y)).
DELTARULE_INLINE Floats softplus(Floats x) {
  const Floats small = exp(-magnitude(x));
  const Floats ratio = small / (2.0F + small);
  const Floats series =
      polynomial(ratio * ratio, 2.0F / 13, 2.0F / 11, 2.0F / 9, 2.0F / 7, 2.0F / 5, 2.0F / 3, 2.0F);
  return multiply_add(ratio, series, at_least(x, Floats{}));
}

// 1 / sqrt(mean(x x) + epsilon), for a row that is padded with zeros to whole vectors.
DELTARULE_INLINE float inverse_rms(const float* row, int count, float epsilon) {
  Floats squares{};
  for (int at = 0; at < count; at += kLanes) {
    squares = multiply_add(load(row + at), load(row + at), squares);
  }
  return 1.0F / __builtin_sqrtf(sum(squares) / static_cast<float>(count) + epsilon);
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
