// Warp-wide tensor-core products and the moves that feed them. Addresses are shared_address().
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace deltarule::detail::gpu::ptx {

// d[16x8] += a[16x16] b[16x8], for Element = __nv_bfloat16 or __half.
template <typename Element>
__device__ __forceinline__ void mma_16x8x16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                            uint32_t b1) {
#define DELTARULE_MMA(TYPE)                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, __half>) {
    DELTARULE_MMA("f16");
  } else {
    DELTARULE_MMA("bf16");
  }
#undef DELTARULE_MMA
}

// d[16x8] += a[16x8] b[8x8]. Operands are fp32 bits, whose low 13 are ignored.
__device__ __forceinline__ void mma_16x8x8_tf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0,
                                                uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same at a depth of 4.
__device__ __forceinline__ void mma_16x8x4_tf32(float (&d)[4], const uint32_t (&a)[2], uint32_t b) {
  asm("mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32"
      " {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(b));
}

// Four 8x8 matrices of 16-bit elements; lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed = false>
__device__ __forceinline__ void load_matrices(uint32_t (&r)[4], uint32_t address) {
#define DELTARULE_LDMATRIX(ORDER)                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" ORDER ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])                         \
               : "r"(address)                                                           \
               : "memory")
  if constexpr (kTransposed) {
    DELTARULE_LDMATRIX(".trans");
  } else {
    DELTARULE_LDMATRIX("");
  }
#undef DELTARULE_LDMATRIX
}

// The inverse of load_matrices; sm_90 and later.
template <bool kTransposed = false>
__device__ __forceinline__ void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
#define DELTARULE_STMATRIX(ORDER)                                                       \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" ORDER ".shared.b16 [%0], {%1,%2,%3,%4};" \
               :                                                                        \
               : "r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])               \
               : "memory")
  if constexpr (kTransposed) {
    DELTARULE_STMATRIX(".trans");
  } else {
    DELTARULE_STMATRIX("");
  }
#undef DELTARULE_STMATRIX
}

__device__ __forceinline__ uint32_t transpose_matrix(uint32_t matrix) {
  uint32_t result;
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

}  // namespace deltarule::detail::gpu::ptx
