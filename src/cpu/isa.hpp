// Dispatch to code that is compiled once per instruction set.
//
// A *.isa.cpp file puts everything in namespace deltarule::detail::cpu::DELTARULE_CPU_ISA, so no
// two builds share a symbol. It must not instantiate containers or algorithms of the standard
// library: those symbols would be shared, and the linker could keep the AVX-512 copy.
#pragma once

#include "deltarule/deltarule.h"

// Declares a function in every instruction set's namespace. Use it inside namespace cpu.
#define DELTARULE_CPU_DECLARE(...) \
  namespace baseline {             \
  __VA_ARGS__;                     \
  }                                \
  namespace avx2 {                 \
  __VA_ARGS__;                     \
  }                                \
  namespace avx512 {               \
  __VA_ARGS__;                     \
  }

// The build of `function` for a deltarule_isa that cpu::choose has returned.
#ifdef __x86_64__
#define DELTARULE_CPU_SELECT(isa, function)          \
  ((isa) == DELTARULE_ISA_AVX512 ? &avx512::function \
   : (isa) == DELTARULE_ISA_AVX2 ? &avx2::function   \
                                 : &baseline::function)
#else
#define DELTARULE_CPU_SELECT(isa, function) (static_cast<void>(isa), &baseline::function)
#endif
