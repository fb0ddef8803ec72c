// Hints that start a range of global memory on its way to L2.
#pragma once

#include <cstdint>

namespace deltarule::detail::gpu::ptx {

// `address` and `bytes` are multiples of 16. Does nothing before sm_90.
__device__ __forceinline__ void prefetch_range([[maybe_unused]] const void* address,
                                               [[maybe_unused]] uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}

}  // namespace deltarule::detail::gpu::ptx
