// A barrier across the blocks of a cluster.
#pragma once

namespace deltarule::detail::gpu::ptx {

// For every thread of the cluster. Publishes the blocks' new mbarriers, and orders nothing else.
__device__ __forceinline__ void open_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

// For every thread of the cluster. Orders memory, and publishes the blocks' new mbarriers.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

}  // namespace deltarule::detail::gpu::ptx
