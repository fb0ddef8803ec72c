#pragma once

// Marks the code that CPU and GPU kernels share. Always inlined, so that a copy compiled for one
// instruction set is never linked into another's kernel.
#ifdef __CUDACC__
#define DELTARULE_SHARED __host__ __device__ __forceinline__
#else
#define DELTARULE_SHARED __attribute__((always_inline)) inline
#endif
