// The special-function unit. Unless it says otherwise, each is within 2 ulp and flushes denormals.
#pragma once

#include <cstdint>

namespace deltarule::detail::gpu::ptx {

__device__ __forceinline__ float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Near 1, the error is 2^-22 absolute instead.
__device__ __forceinline__ float log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float rsqrt(float x) {
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Its relative error is at most 2^-11.
__device__ __forceinline__ float tanh(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Written in C++, this becomes a product of 64-bit numbers.
__device__ __forceinline__ int64_t multiply_add_wide(int32_t left, int32_t right, int64_t sum) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(sum) : "r"(left), "r"(right));
  return sum;
}

}  // namespace deltarule::detail::gpu::ptx
