// TMA, the tensor memory accelerator of sm_90, on tensors of four axes.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/ptx/barrier.cuh"

namespace deltarule::detail::gpu::ptx {

// True in one lane of a whole warp, the same each time. Unlike a test of the lane, it tells ptxas
// that one thread issues the copies that follow.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// `at` is the box's first element, innermost axis first. Elements out of bounds read as zero.
__device__ __forceinline__ void load_box(uint32_t destination, const CUtensorMap& map, int4 at,
                                         Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2,%3,%4,%5}], [%6];" ::"r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address())
      : "memory");
}

// The same, to that place and that barrier in both blocks of a cluster of two.
__device__ __forceinline__ void load_box_for_pair(uint32_t destination, const CUtensorMap& map,
                                                  int4 at, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2,%3,%4,%5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address()),
      "h"(uint16_t{3})
      : "memory");
}

// Both addresses and the size are multiples of 16.
__device__ __forceinline__ void load_bytes(void* destination, const void* source, uint32_t bytes,
                                           Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(destination)),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1,%2,%3,%4}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, int4 at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1,%2,%3,%4}], [%5];" ::"l"(
          &map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(source)
      : "memory");
}

// Three of the above, for data that is not needed again: its lines are the first to leave L2.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void stream_bytes_in(void* destination, const void* source,
                                                uint32_t bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(destination)),
      "l"(source), "r"(bytes), "r"(barrier.address()), "l"(evict_first())
      : "memory");
}

__device__ __forceinline__ void stream_box_in(uint32_t destination, const CUtensorMap& map, int4 at,
                                              Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2,%3,%4,%5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier.address()),
      "l"(evict_first())
      : "memory");
}

__device__ __forceinline__ void stream_box_out(const CUtensorMap& map, int4 at, uint32_t source) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1,%2,%3,%4}], [%5], %6;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(source), "l"(evict_first())
      : "memory");
}

// Ends a group of stores. Returns once all but this thread's last kPending groups have read their
// shared memory.
template <int kPending = 0>
__device__ __forceinline__ void wait_box_stores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read %0;" ::"n"(kPending)
               : "memory");
}

}  // namespace deltarule::detail::gpu::ptx
