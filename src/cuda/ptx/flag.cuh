// Flags in global memory, by which one block tells another that its writes are done.
#pragma once

#include <cstdint>

namespace deltarule::detail::gpu::ptx {

__device__ __forceinline__ void raise_flag(uint32_t* flag) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(1U) : "memory");
}

__device__ __forceinline__ bool is_raised(const uint32_t* flag) {
  uint32_t raised;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
  return raised != 0;
}

// Later loads see what others have written since, even where this block has read before.
__device__ __forceinline__ void forget_cached_reads() {
  asm volatile("fence.acquire.gpu;" ::: "memory");
}

}  // namespace deltarule::detail::gpu::ptx
