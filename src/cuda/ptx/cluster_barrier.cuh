// A barrier across the blocks of a cluster.
#pragma once

namespace deltarule::detail::gpu::ptx {

// Both are for every thread of the cluster. They publish the blocks' new mbarriers, and order
// nothing else.
__device__ __forceinline__ void arrive_at_opening() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
}

__device__ __forceinline__ void wait_for_opening() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

// For every thread of the cluster. Orders memory, and publishes the blocks' new mbarriers.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

}  // namespace deltarule::detail::gpu::ptx
