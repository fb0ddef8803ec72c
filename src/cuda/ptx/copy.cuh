// Per-thread asynchronous copies from global to shared memory.
#pragma once

#include <cstdint>

namespace deltarule::detail::gpu::ptx {

// Copies 16 aligned bytes, of which those from `source_bytes` on are zeros and are not read.
__device__ __forceinline__ void copy_async_16(uint32_t destination, const void* source,
                                              uint32_t source_bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(destination), "l"(source), "r"(source_bytes)
               : "memory");
}

// The same for 4 bytes.
__device__ __forceinline__ void copy_async_4(uint32_t destination, const void* source,
                                             uint32_t source_bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(destination), "l"(source), "r"(source_bytes)
               : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kPendingGroups>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
}

// In a ring of up to four stages, with a group of copies for each but the one in use.
__device__ __forceinline__ void wait_for_oldest_stage(int stages) {
  if (stages == 4) {
    wait_copies<2>();
  } else if (stages == 3) {
    wait_copies<1>();
  } else {
    wait_copies<0>();
  }
}

__device__ __forceinline__ void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace deltarule::detail::gpu::ptx
