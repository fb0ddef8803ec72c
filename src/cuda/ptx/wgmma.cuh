// Asynchronous tensor-core products of a warpgroup (sm_90a), with 64 rows.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace deltarule::detail::gpu::ptx {

// Describes an operand in shared memory: panels of rows of 128 or 64 bytes, with the swizzle of
// that size. They are `panel_stride` bytes apart, which is 64 rows of 128 bytes unless it is given.
struct Operand {
  uint32_t low;
  uint32_t row_bytes = 128;

  __device__ __forceinline__ static Operand at(uint32_t address, uint32_t panel_stride = 8192,
                                               uint32_t row_bytes = 128) {
    constexpr uint32_t kWithinBlock = 0x3ffff;  // higher bits hold the rank in a cluster
    return {(address & kWithinBlock) / 16 | panel_stride / 16 << 16U, row_bytes};
  }
  [[nodiscard]] __device__ __forceinline__ Operand advanced(uint32_t bytes) const {
    return {low + bytes / 16, row_bytes};
  }
  [[nodiscard]] __device__ __forceinline__ uint64_t bits() const {
    const uint64_t eight_row_stride = 8 * row_bytes / 16;
    const uint64_t swizzle = row_bytes == 128 ? 1 : 2;
    return low | eight_row_stride << 32U | swizzle << 62U;
  }
};

// Sixteen rows in shared memory, as 16x16 blocks of four 8x8 quarters, down and then across.
struct BlockRow {
  uint32_t address;

  [[nodiscard]] __device__ __forceinline__ uint64_t bits() const {
    constexpr uint64_t kDownStride = 128 / 16;
    constexpr uint64_t kAcrossStride = 256 / 16;
    return address / 16 | kDownStride << 16U | kAcrossStride << 32U;
  }
};

#define DELTARULE_KEPT(VALUE) "+f"(VALUE)
#define DELTARULE_FRESH(VALUE) "=f"(VALUE)
#define DELTARULE_D4(USE, I) USE(d[(I)]), USE(d[(I) + 1]), USE(d[(I) + 2]), USE(d[(I) + 3])
#define DELTARULE_D16(USE, I)                                                   \
  DELTARULE_D4(USE, I), DELTARULE_D4(USE, (I) + 4), DELTARULE_D4(USE, (I) + 8), \
      DELTARULE_D4(USE, (I) + 12)
#define DELTARULE_D32(USE, I) DELTARULE_D16(USE, I), DELTARULE_D16(USE, (I) + 16)
#define DELTARULE_FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define DELTARULE_FIRST_32 \
  DELTARULE_FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define DELTARULE_SECOND_32                                          \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
// A product that overwrites d must not name it as an input: the compiler would share the undefined
// values among products, and ptxas would then serialise them.
#define DELTARULE_FOR_USE(PRODUCT, TYPES) \
  if (accumulate) {                       \
    PRODUCT(TYPES, DELTARULE_KEPT);       \
  } else {                                \
    PRODUCT(TYPES, DELTARULE_FRESH);      \
  }
#define DELTARULE_FOR_ELEMENT(PRODUCT)             \
  if constexpr (std::is_same_v<Element, __half>) { \
    DELTARULE_FOR_USE(PRODUCT, "f16.f16")          \
  } else {                                         \
    DELTARULE_FOR_USE(PRODUCT, "bf16.bf16")        \
  }

// d[64x16] (+)= a b^T, with a in registers.
template <typename Element>
__device__ __forceinline__ void wgmma_64x16(float (&d)[8], const uint32_t (&a)[4], Operand b,
                                            bool accumulate) {
#define DELTARULE_PRODUCT(TYPES, USE)                     \
  asm volatile(                                           \
      "{ .reg .pred p; setp.ne.u32 p, %13, 0;"            \
      "wgmma.mma_async.sync.aligned.m64n16k16.f32." TYPES \
      " {%0,%1,%2,%3,%4,%5,%6,%7},"                       \
      " {%8,%9,%10,%11}, %12, p, 1, 1, 0; }"              \
      : DELTARULE_D4(USE, 0), DELTARULE_D4(USE, 4)        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int{accumulate}))
  DELTARULE_FOR_ELEMENT(DELTARULE_PRODUCT);
#undef DELTARULE_PRODUCT
}

// d[64x32] (+)= a b^T, with a in registers.
template <typename Element>
__device__ __forceinline__ void wgmma_64x32(float (&d)[16], const uint32_t (&a)[4], Operand b,
                                            bool accumulate) {
#define DELTARULE_PRODUCT(TYPES, USE)                                             \
  asm volatile(                                                                   \
      "{ .reg .pred p; setp.ne.u32 p, %21, 0;"                                    \
      "wgmma.mma_async.sync.aligned.m64n32k16.f32." TYPES " {" DELTARULE_FIRST_16 \
      "}, {%16,%17,%18,%19}, %20, p, 1, 1, 0; }"                                  \
      : DELTARULE_D16(USE, 0)                                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int{accumulate}))
  DELTARULE_FOR_ELEMENT(DELTARULE_PRODUCT);
#undef DELTARULE_PRODUCT
}

// d[64x64] (+)= a b, with a in registers and b as 16 rows of a panel.
template <typename Element>
__device__ __forceinline__ void wgmma_64x64_rows(float (&d)[32], const uint32_t (&a)[4], Operand b,
                                                 bool accumulate) {
#define DELTARULE_PRODUCT(TYPES, USE)                                             \
  asm volatile(                                                                   \
      "{ .reg .pred p; setp.ne.u32 p, %37, 0;"                                    \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPES " {" DELTARULE_FIRST_32 \
      "}, {%32,%33,%34,%35}, %36, p, 1, 1, 1; }"                                  \
      : DELTARULE_D32(USE, 0)                                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int{accumulate}))
  DELTARULE_FOR_ELEMENT(DELTARULE_PRODUCT);
#undef DELTARULE_PRODUCT
}

// d[64x64] (+)= a b^T, with a in registers.
template <typename Element>
__device__ __forceinline__ void wgmma_64x64(float (&d)[32], const uint32_t (&a)[4], Operand b,
                                            bool accumulate) {
#define DELTARULE_PRODUCT(TYPES, USE)                                             \
  asm volatile(                                                                   \
      "{ .reg .pred p; setp.ne.u32 p, %37, 0;"                                    \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPES " {" DELTARULE_FIRST_32 \
      "}, {%32,%33,%34,%35}, %36, p, 1, 1, 0; }"                                  \
      : DELTARULE_D32(USE, 0)                                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int{accumulate}))
  DELTARULE_FOR_ELEMENT(DELTARULE_PRODUCT);
#undef DELTARULE_PRODUCT
}

// d[64x64] (+)= a b^T, with a in shared memory.
template <typename Element>
__device__ __forceinline__ void wgmma_64x64(float (&d)[32], Operand a, Operand b, bool accumulate) {
#define DELTARULE_PRODUCT(TYPES, USE)                                             \
  asm volatile(                                                                   \
      "{ .reg .pred p; setp.ne.u32 p, %34, 0;"                                    \
      "wgmma.mma_async.sync.aligned.m64n64k16.f32." TYPES " {" DELTARULE_FIRST_32 \
      "}, %32, %33, p, 1, 1, 0, 0; }"                                             \
      : DELTARULE_D32(USE, 0)                                                     \
      : "l"(a.bits()), "l"(b.bits()), "r"(int{accumulate}))
  DELTARULE_FOR_ELEMENT(DELTARULE_PRODUCT);
#undef DELTARULE_PRODUCT
}

// d[64x128] (+)= a b, with a in registers and b's 16 rows running across two panels. Without
// kByRows it is a b^T.
template <typename Element, bool kByRows = true>
__device__ __forceinline__ void wgmma_64x128(float (&d)[64], const uint32_t (&a)[4], Operand b,
                                             bool accumulate = true) {
#define DELTARULE_PRODUCT(TYPES, USE)                                                    \
  asm volatile(                                                                          \
      "{ .reg .pred p; setp.ne.u32 p, %69, 0;"                                           \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPES " {" DELTARULE_FIRST_32       \
      "," DELTARULE_SECOND_32 "}, {%64,%65,%66,%67}, %68, p, 1, 1, %70; }"               \
      : DELTARULE_D32(USE, 0), DELTARULE_D32(USE, 32)                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int{accumulate}), \
        "n"(int{kByRows}))
  DELTARULE_FOR_ELEMENT(DELTARULE_PRODUCT);
#undef DELTARULE_PRODUCT
}

// d[64x128] (+)= a b, with both in shared memory.
template <typename Element>
__device__ __forceinline__ void wgmma_64x128(float (&d)[64], Operand a, BlockRow b,
                                             bool accumulate) {
#define DELTARULE_PRODUCT(TYPES, USE)                                              \
  asm volatile(                                                                    \
      "{ .reg .pred p; setp.ne.u32 p, %66, 0;"                                     \
      "wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPES " {" DELTARULE_FIRST_32 \
      "," DELTARULE_SECOND_32 "}, %64, %65, p, 1, 1, 0, 1; }"                      \
      : DELTARULE_D32(USE, 0), DELTARULE_D32(USE, 32)                              \
      : "l"(a.bits()), "l"(b.bits()), "r"(int{accumulate}))
  DELTARULE_FOR_ELEMENT(DELTARULE_PRODUCT);
#undef DELTARULE_PRODUCT
}

// d[64x32] (+)= a b^T at a depth of 8, in TF32: the low 13 bits of each operand are ignored.
__device__ __forceinline__ void wgmma_64x32_tf32(float (&d)[16], const uint32_t (&a)[4], Operand b,
                                                 bool accumulate) {
#define DELTARULE_PRODUCT(TYPES, USE)                                            \
  asm volatile(                                                                  \
      "{ .reg .pred p; setp.ne.u32 p, %21, 0;"                                   \
      "wgmma.mma_async.sync.aligned.m64n32k8.f32." TYPES " {" DELTARULE_FIRST_16 \
      "}, {%16,%17,%18,%19}, %20, p, 1, 1; }"                                    \
      : DELTARULE_D16(USE, 0)                                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.bits()), "r"(int{accumulate}))
  DELTARULE_FOR_USE(DELTARULE_PRODUCT, "tf32.tf32");
#undef DELTARULE_PRODUCT
}

#undef DELTARULE_FOR_ELEMENT
#undef DELTARULE_FOR_USE
#undef DELTARULE_SECOND_32
#undef DELTARULE_FIRST_32
#undef DELTARULE_FIRST_16
#undef DELTARULE_D32
#undef DELTARULE_D16
#undef DELTARULE_D4
#undef DELTARULE_FRESH
#undef DELTARULE_KEPT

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
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    asm volatile("" : "+f"(registers[index])::"memory");
  }
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&fragments)[kCount][4]) {
#pragma unroll
  for (int index = 0; index < 4 * kCount; ++index) {
    asm volatile("" : "+r"(fragments[index / 4][index % 4])::"memory");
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

}  // namespace deltarule::detail::gpu::ptx
