// Asynchronous tensor-core products of a warpgroup (sm_90a), with 64 rows and a depth of 16.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace deltarule::detail::ptx {

// Describes an operand in shared memory: panels of 64 rows of 128 bytes with the 128-byte swizzle.
struct Operand {
  uint32_t low;

  __device__ __forceinline__ static Operand at(uint32_t address) {
    constexpr uint32_t kPanelStride = 8192 / 16;
    return {address / 16 | kPanelStride << 16U};
  }
  [[nodiscard]] __device__ __forceinline__ Operand advanced(uint32_t bytes) const {
    return {low + bytes / 16};
  }
  [[nodiscard]] __device__ __forceinline__ uint64_t bits() const {
    constexpr uint64_t kEightRowStride = 1024 / 16;
    constexpr uint64_t kSwizzle128 = 1;
    return low | kEightRowStride << 32U | kSwizzle128 << 62U;
  }
};

#define DELTARULE_D8(I)                                                                 \
  "+f"(d[(I)]), "+f"(d[(I) + 1]), "+f"(d[(I) + 2]), "+f"(d[(I) + 3]), "+f"(d[(I) + 4]), \
      "+f"(d[(I) + 5]), "+f"(d[(I) + 6]), "+f"(d[(I) + 7])
#define DELTARULE_D32(I) \
  DELTARULE_D8(I), DELTARULE_D8((I) + 8), DELTARULE_D8((I) + 16), DELTARULE_D8((I) + 24)
#define DELTARULE_FIRST_32                                 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define DELTARULE_SECOND_32                                          \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define DELTARULE_FOR_ELEMENT(PRODUCT)             \
  if constexpr (std::is_same_v<Element, __half>) { \
    PRODUCT("f16.f16");                            \
  } else {                                         \
    PRODUCT("bf16.bf16");                          \
  }

// d[64x64] (+)= a b^T, with a in registers.
template <typename Element>
__device__ __forceinline__ void wgmma_64x64(float (&d)[32], const uint32_t (&a)[4], Operand b,
                                            bool accumulate) {
#define DELTARULE_PRODUCT(TYPES)                                                  \
  asm volatile(                                                                   \
      "{ .reg .pred p; setp.ne.u32 p, %37, 0;"                                    \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPES " {" DELTARULE_FIRST_32 \
      "}, {%32,%33,%34,%35}, %36, p, 1, 1, 0; }"                                  \
      : DELTARULE_D32(0)                                                          \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int{accumulate}))
  DELTARULE_FOR_ELEMENT(DELTARULE_PRODUCT)
#undef DELTARULE_PRODUCT
}

// d[64x64] (+)= a b^T, with a in shared memory.
template <typename Element>
__device__ __forceinline__ void wgmma_64x64(float (&d)[32], Operand a, Operand b, bool accumulate) {
#define DELTARULE_PRODUCT(TYPES)                                                  \
  asm volatile(                                                                   \
      "{ .reg .pred p; setp.ne.u32 p, %34, 0;"                                    \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPES " {" DELTARULE_FIRST_32 \
      "}, %32, %33, p, 1, 1, 0, 0; }"                                             \
      : DELTARULE_D32(0)                                                          \
      : "l"(a.bits()), "l"(b.bits()), "r"(int{accumulate}))
  DELTARULE_FOR_ELEMENT(DELTARULE_PRODUCT)
#undef DELTARULE_PRODUCT
}

// d[64x128] += a b, with a in registers and b's 16 rows running across two panels.
template <typename Element>
__device__ __forceinline__ void wgmma_64x128(float (&d)[64], const uint32_t (&a)[4], Operand b){
#define DELTARULE_PRODUCT(TYPES)                                                   \
  asm volatile(                                                                    \
      "{ .reg .pred p; setp.ne.u32 p, 1, 0;"                                       \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPES " {" DELTARULE_FIRST_32 \
      "," DELTARULE_SECOND_32 "}, {%64,%65,%66,%67}, %68, p, 1, 1, 1; }"           \
      : DELTARULE_D32(0), DELTARULE_D32(32)                                        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()))
    DELTARULE_FOR_ELEMENT(DELTARULE_PRODUCT)
#undef DELTARULE_PRODUCT
}

#undef DELTARULE_FOR_ELEMENT
#undef DELTARULE_SECOND_32
#undef DELTARULE_FIRST_32
#undef DELTARULE_D32
#undef DELTARULE_D8

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPendingGroups>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPendingGroups) : "memory");
}

// Keeps the compiler from moving work on these registers across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) {
    asm volatile("" : "+f"(value)::"memory");
  }
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&fragments)[kCount][4]) {
#pragma unroll
  for (auto& a : fragments) {
    asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
  }
}

// Moves a warpgroup from the kernel's kLaunched registers a thread to kWanted.
template <int kLaunched, int kWanted>
__device__ __forceinline__ void set_register_limit() {
  if constexpr (kWanted > kLaunched) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kWanted));
  } else if constexpr (kWanted < kLaunched) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kWanted));
  }
}

}  // namespace deltarule::detail::ptx
