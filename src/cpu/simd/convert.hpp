// Loads and stores of fp32, bf16 and fp16 as float vectors. Stores round to nearest even.
#pragma once

#include "core/views.hpp"
#include "cpu/simd/vector.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

enum class Bf16 : uint16_t {};
enum class F16 : uint16_t {};

using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

DELTARULE_INLINE Halves load_halves(const void* source) {
  Halves halves;
  __builtin_memcpy(&halves, source, sizeof halves);
  return halves;
}

DELTARULE_INLINE void store_halves(void* target, Halves halves) {
  __builtin_memcpy(target, &halves, sizeof halves);
}

// GCC splits the generic conversions into half-width pieces.
DELTARULE_INLINE Bits widen(Halves halves) {
#if defined(__AVX512F__)
  return bits_as<Bits>(_mm512_maskz_cvtepu16_epi32(0xFFFF, bits_as<__m256i>(halves)));
#elif defined(__AVX2__)
  return bits_as<Bits>(_mm256_cvtepu16_epi32(bits_as<__m128i>(halves)));
#elif defined(__aarch64__)
  return vmovl_u16(halves);
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

// Every lane must fit 16 bits.
DELTARULE_INLINE Halves narrow(Bits bits) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto whole = bits_as<__m256i>(bits);
  return bits_as<Halves>(
      _mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
#else
  return __builtin_convertvector(bits, Halves);
#endif
}

DELTARULE_INLINE Floats load(const Bf16* source) {
  return bits_as<Floats>(widen(load_halves(source)) << 16);
}

DELTARULE_INLINE void store(Bf16* target, Floats vector) {
  const auto bits = bits_as<Bits>(vector);
  const Bits rounded = bits + 0x7FFFU + ((bits >> 16) & 1U);
  // NOLINTNEXTLINE(misc-redundant-expression): false for NaN, which rounding could carry to zero
  store_halves(target, narrow((vector == vector ? rounded : bits | 0x400000U) >> 16));
}

DELTARULE_INLINE Floats load(const F16* source) {
  const Halves halves = load_halves(source);
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, bits_as<__m256i>(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bits_as<__m128i>(halves));
#elif defined(__aarch64__)
  return vcvt_f32_f16(vreinterpret_f16_u16(halves));
#else
  const Bits bits = widen(halves);
  const Bits size = bits & 0x7FFFU;
  const Bits normal = (size << 13) + (112U << 23);
  const auto denormal =
      bits_as<Bits>(__builtin_convertvector(bits_as<Ints>(size), Floats) * 0x1p-24F);
  const Bits finite = size < 0x400U ? denormal : normal;
  return bits_as<Floats>((size < 0x7C00U ? finite : normal | 0x7F800000U) | (bits ^ size) << 16);
#endif
}

DELTARULE_INLINE void store(F16* target, Floats vector) {
#if defined(__AVX512F__)
  store_halves(target,
               bits_as<Halves>(_mm512_maskz_cvtps_ph(0xFFFF, vector, _MM_FROUND_TO_NEAREST_INT)));
#elif defined(__AVX2__)
  store_halves(target, bits_as<Halves>(_mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT)));
#elif defined(__aarch64__)
  store_halves(target, vreinterpret_u16_f16(vcvt_f16_f32(vector)));
#else
  const Floats size = magnitude(vector);
  const auto bits = bits_as<Bits>(size);
  const Bits normal = (bits - (112U << 23) + 0xFFFU + ((bits >> 13) & 1U)) >> 13;
  // The last place of 0.5 is that of an fp16 denormal, so the addition does the rounding.
  const Bits denormal = bits_as<Bits>(size + 0.5F) - 0x3F000000U;
  const Bits special = bits > 0x7F800000U ? Bits{} + 0x7E00U : Bits{} + 0x7C00U;
  const Bits rounded = size < 0x1p16F ? (size < 0x1p-14F ? denormal : normal) : special;
  store_halves(target, narrow(rounded | (bits_as<Bits>(vector) ^ bits) >> 16));
#endif
}

// The first `count` elements, then zeros. Reads nothing past them.
template <typename Element>
__attribute__((noinline)) Floats load_first(const Element* source, int count) {
  Element padded[kLanes] = {};
  __builtin_memcpy(padded, source, smaller(count, kLanes) * sizeof(Element));
  return load(padded);
}

template <typename Element>
__attribute__((noinline)) void store_first(Element* target, Floats vector, int count) {
  Element padded[kLanes];
  store(padded, vector);
  __builtin_memcpy(target, padded, smaller(count, kLanes) * sizeof(Element));
}

// Calls visitor(pointer) with `data` as a pointer to its float type.
template <typename Visitor>
DELTARULE_INLINE void with_elements(void* data, int32_t dtype, Visitor visitor) {
  if (dtype == DELTARULE_F32) {
    visitor(static_cast<float*>(data));
  } else if (dtype == DELTARULE_BF16) {
    visitor(static_cast<Bf16*>(data));
  } else {
    visitor(static_cast<F16*>(data));
  }
}

// Calls visitor(offset, vector) over `count` elements. The last vector is padded with zeros.
template <typename Element, typename Visitor>
DELTARULE_INLINE void for_each_vector(const Element* source, int count, Visitor visitor) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) {
    visitor(offset, load(source + offset));
  }
  if (offset < count) {
    visitor(offset, load_first(source + offset, count % kLanes));
  }
}

template <typename Visitor>
DELTARULE_INLINE void for_each_vector(const void* data, int32_t dtype, int count, Visitor visitor) {
  if (dtype == DELTARULE_F32) {
    for_each_vector(static_cast<const float*>(data), count, visitor);
  } else if (dtype == DELTARULE_BF16) {
    for_each_vector(static_cast<const Bf16*>(data), count, visitor);
  } else {
    for_each_vector(static_cast<const F16*>(data), count, visitor);
  }
}

// One element, of any float type.
float load_element(const void* data, int32_t dtype, int64_t offset);

// Converts `count` elements from `offset` on, and fills the rest of the last vector with zeros.
void load_row(const void* data, int32_t dtype, int64_t offset, int count, float* row);

// Writes exactly `count` elements. `row` is readable up to a whole vector.
void store_row(void* data, int32_t dtype, int64_t offset, int count, const float* row);

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
