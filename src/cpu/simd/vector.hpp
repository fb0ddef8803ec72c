// The widest float vector of the instruction set being compiled. For *.isa.cpp files only.
#pragma once

#include <cstdint>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define DELTARULE_INLINE __attribute__((always_inline)) inline
#define DELTARULE_INLINE_LAMBDA __attribute__((always_inline))
#define DELTARULE_UNROLL _Pragma("GCC unroll 16")

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

inline constexpr int kCacheLine = 64;
inline constexpr int kIntoL2 = 2;  // the locality of a __builtin_prefetch that spares the L1 cache

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));

template <typename To, typename From>
DELTARULE_INLINE To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

DELTARULE_INLINE Floats broadcast(float value) { return value - Floats{}; }

DELTARULE_INLINE Floats load(const float* source) {
  Floats vector;
  __builtin_memcpy(&vector, source, sizeof vector);
  return vector;
}

DELTARULE_INLINE void store(float* target, Floats vector) {
  // Unlike memcpy, this tells the compiler that only floats change.
  // A typedef, because Clang ignores the alignment in an alias declaration.
  typedef float Unaligned __attribute__((vector_size(kLanes * 4), aligned(4)));
  *reinterpret_cast<Unaligned*>(target) = vector;
}

// Fills whole vectors.
DELTARULE_INLINE void fill(float* target, int count, float value) {
  for (int index = 0; index < count; index += kLanes) {
    store(target + index, broadcast(value));
  }
}

DELTARULE_INLINE Ints lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) { return Ints{kLane...}; }
  (std::make_integer_sequence<int, kLanes>{});
}

// a * b + c, rounded the same way wherever it is inlined.
DELTARULE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// These three keep a NaN in `x`.
DELTARULE_INLINE Floats at_most(Floats x, Floats limit) { return limit < x ? limit : x; }
DELTARULE_INLINE Floats at_least(Floats x, Floats limit) { return limit > x ? limit : x; }
DELTARULE_INLINE Floats magnitude(Floats x) {
  return bits_as<Floats>(bits_as<Bits>(x) & 0x7FFFFFFFU);
}

// One step of a transpose: `low` takes the lanes of both whose index lacks the bit kDistance, and
// `high` takes the others.
template <int kDistance, int... kLane>
DELTARULE_INLINE void exchange(Floats& low, Floats& high,
                               std::integer_sequence<int, kLane...> /*lanes*/) {
  const Floats first = low;
  low = __builtin_shufflevector(first, high,
                                ((kLane & kDistance) != 0 ? kLanes + kLane - kDistance : kLane)...);
  high = __builtin_shufflevector(
      first, high, ((kLane & kDistance) != 0 ? kLanes + kLane : kLane + kDistance)...);
}

template <int kDistance>
DELTARULE_INLINE void exchange(Floats& low, Floats& high) {
  exchange<kDistance>(low, high, std::make_integer_sequence<int, kLanes>{});
}

// Transposes kLanes vectors in place.
template <int kDistance = kLanes / 2>
DELTARULE_INLINE void transpose(Floats* rows) {
  DELTARULE_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if ((row & kDistance) == 0) {
      exchange<kDistance>(rows[row], rows[row + kDistance]);
    }
  }
  if constexpr (kDistance > 1) {
    transpose<kDistance / 2>(rows);
  }
}

// Lane i is the sum of the lanes of rows[i], for kLanes rows. Far cheaper than a sum() for each.
template <int kDistance = kLanes / 2>
DELTARULE_INLINE Floats row_sums(const Floats* rows) {
  Floats folded[kDistance];
  DELTARULE_UNROLL
  for (int row = 0; row < kDistance; ++row) {
    Floats low = rows[row];
    Floats high = rows[row + kDistance];
    exchange<kDistance>(low, high);
    folded[row] = low + high;
  }
  if constexpr (kDistance > 1) {
    return row_sums<kDistance / 2>(folded);
  } else {
    return folded[0];
  }
}

template <int kDistance = kLanes / 2, typename Combine>
DELTARULE_INLINE float reduce(Floats vector, Combine combine) {
  Floats other = vector;
  exchange<kDistance>(vector, other);
  if constexpr (kDistance > 1) {
    return reduce<kDistance / 2>(combine(vector, other), combine);
  } else {
    return combine(vector, other)[0];
  }
}

DELTARULE_INLINE float sum(Floats vector) {
  return reduce(vector, [](Floats a, Floats b) { return a + b; });
}

DELTARULE_INLINE float largest(Floats vector) {
  return reduce(vector, [](Floats a, Floats b) { return at_least(a, b); });
}

// For each lane, over whole vectors. Passes over NaN.
DELTARULE_INLINE Floats largest_magnitudes(const float* floats, int count) {
  Floats most{};
  for (int index = 0; index < count; index += kLanes) {
    most = at_least(most, magnitude(load(floats + index)));
  }
  return most;
}

DELTARULE_INLINE constexpr int round_up(int count, int unit) {
  return (count + unit - 1) / unit * unit;
}

template <typename Number>
DELTARULE_INLINE constexpr Number smaller(Number a, Number b) {
  return b < a ? b : a;
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
