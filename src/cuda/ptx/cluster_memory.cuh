// Reaches the shared memory of another block of the cluster (sm_90).
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace deltarule::detail::gpu::ptx {

// Whether the code being compiled may use any of this.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
inline constexpr bool kHasClusters = true;
#else
inline constexpr bool kHasClusters = false;
#endif

// The cluster's number along x.
__device__ __forceinline__ int cluster_in_row() {
  int cluster;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(cluster));
  return cluster;
}

__device__ __forceinline__ int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Around a barrier, these order a block's writes to its shared memory before another's reads.
__device__ __forceinline__ void release_shared_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}
__device__ __forceinline__ void acquire_shared_from_cluster() {
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
}

// Every address given to it is one of this block's, and stands for the same place in that block.
// `arrived` counts the bytes that reach it.
class RemoteBlock {
 public:
  __device__ __forceinline__ explicit RemoteBlock(int rank) : rank_(rank) {}

  __device__ __forceinline__ void arrive(const Mbarrier& barrier) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map(barrier.address()))
                 : "memory");
  }

  __device__ __forceinline__ void store(uint32_t address, float value,
                                        const Mbarrier& arrived) const {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     map(address)),
                 "r"(__float_as_uint(value)), "r"(map(arrived.address()))
                 : "memory");
  }

  // A barrier of the cluster must follow.
  __device__ __forceinline__ void store(const uint32_t& place, uint32_t value) const {
    asm volatile("st.shared::cluster.b32 [%0], %1;" ::"r"(map(shared_address(&place))), "r"(value)
                 : "memory");
  }

  // From `further` bytes after `place`.
  [[nodiscard]] __device__ __forceinline__ uint4 load(const uint4& place, uint32_t further) const {
    uint4 bits;
    asm volatile("ld.shared::cluster.v4.b32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "r"(map(shared_address(&place)) + further)
                 : "memory");
    return bits;
  }

  __device__ __forceinline__ void store(uint32_t address, float2 values,
                                        const Mbarrier& arrived) const {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1,%2}, [%3];" ::"r"(
            map(address)),
        "r"(__float_as_uint(values.x)), "r"(__float_as_uint(values.y)), "r"(map(arrived.address()))
        : "memory");
  }

  __device__ __forceinline__ void store(uint32_t address, float4 values,
                                        const Mbarrier& arrived) const {
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1,%2,%3,%4}, [%5];" ::
            "r"(map(address)),
        "r"(__float_as_uint(values.x)), "r"(__float_as_uint(values.y)),
        "r"(__float_as_uint(values.z)), "r"(__float_as_uint(values.w)), "r"(map(arrived.address()))
        : "memory");
  }

  // By TMA. The address and size are multiples of 16.
  __device__ __forceinline__ void copy(uint32_t address, uint32_t bytes,
                                       const Mbarrier& arrived) const {
    asm volatile(
        "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
        " [%0], [%1], %2, [%3];" ::"r"(map(address)),
        "r"(address), "r"(bytes), "r"(map(arrived.address()))
        : "memory");
  }
  template <typename Object>
  __device__ __forceinline__ void copy(const Object& object, const Mbarrier& arrived) const {
    copy(shared_address(&object), sizeof(Object), arrived);
  }

 private:
  [[nodiscard]] __device__ __forceinline__ uint32_t map(uint32_t address) const {
    uint32_t mapped;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank_));
    return mapped;
  }

  int rank_;
};

}  // namespace deltarule::detail::gpu::ptx
