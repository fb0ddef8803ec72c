// AVX-512 BF16: a 32-bit lane holds two bf16 numbers, and one instruction adds both their products.
// Written as assembly, so that the AVX-512 build can choose it at run time.
#pragma once

#include "cpu/simd/vector.hpp"

#ifdef __AVX512F__
namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

// AMD's chips issue it as fast as an fp32 multiply-add. Intel's are slower than two of those.
inline bool pairs_are_fast() {
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
}

// The lanes of `first`, then those of `second`, rounded to bf16.
DELTARULE_INLINE Floats pair_neighbours(Floats first, Floats second) {
  Floats pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "vm"(first), "v"(second));
  return pairs;
}

// Lane i holds first[i] and second[i], rounded to bf16.
DELTARULE_INLINE Floats pair_rows(Floats first, Floats second) {
  const Ints order = lane_numbers() | (lane_numbers() + kLanes) << 16;
  return bits_as<Floats>(_mm512_permutexvar_epi16(
      bits_as<__m512i>(order), bits_as<__m512i>(pair_neighbours(first, second))));
}

DELTARULE_INLINE Floats multiply_add_pairs(Floats a, Floats b, Floats total) {
  asm("vdpbf16ps %1, %2, %0" : "+v"(total) : "v"(a), "v"(b));
  return total;
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
#endif
