// Named barriers, and the shared-memory barriers of sm_90 that also count bytes.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"

namespace deltarule::detail::gpu::ptx {

__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts towards a barrier at which others wait.
__device__ __forceinline__ void arrive_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// For the whole block, whose warps may come from different places in the code. __syncthreads() does
// not allow that.
__device__ __forceinline__ void sync_roles() { asm volatile("barrier.sync 0;" ::: "memory"); }

__device__ __forceinline__ bool sync_roles_any(bool vote) {
  uint32_t result;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; barrier.red.or.pred p, 0, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(result)
      : "r"(static_cast<uint32_t>(vote))
      : "memory");
  return result != 0;
}

__device__ __forceinline__ bool sync_threads_any(int barrier, int threads, bool vote) {
  uint32_t result;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(result)
      : "r"(barrier), "r"(threads), "r"(static_cast<uint32_t>(vote))
      : "memory");
  return result != 0;
}

// Every lane arrives for itself. One lane after __syncwarp() would be no faster, and racecheck
// cannot follow that.
class Mbarrier {
 public:
  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  __device__ __forceinline__ void arrive(uint32_t times) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(times)
                 : "memory");
  }

  __device__ __forceinline__ void expect_bytes(uint32_t bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Returns once phase `phase` is complete. Only parity is compared, so the barrier must be in
  // that phase or the next.
  __device__ __forceinline__ void wait(uint32_t phase) {
    asm volatile(
        "{ .reg .pred p;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 0x989680;\n"
        "@!p bra AGAIN; }" ::"r"(address()),
        "r"(phase & 1U)
        : "memory");
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t address() const {
    return shared_address(&word_);
  }

 private:
  uint64_t word_;
};

// Orders this thread's shared-memory writes before later reads by wgmma or TMA.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace deltarule::detail::gpu::ptx
