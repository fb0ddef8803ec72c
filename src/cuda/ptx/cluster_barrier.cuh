// A barrier across the blocks of a cluster.
#pragma once

namespace deltarule::detail::gpu::ptx {

// Both are for every thread that has not exited, and do nothing before sm_90. The arrival orders
// no memory: it serves to say that values have been read, once they are in use.
__device__ __forceinline__ void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

__device__ __forceinline__ void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// For every thread of the cluster. Orders memory, and publishes the blocks' new mbarriers.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

}  // namespace deltarule::detail::gpu::ptx
