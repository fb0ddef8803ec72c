// Products of typed tiles by a warpgroup (sm_90a), whose four warps hold 16 rows each.
//
// They are asynchronous. A caller pins the registers that they read, calls ptx::wgmma_fence(),
// issues them, and closes a group of them with ptx::wgmma_commit(). Until await_products() it must
// leave their registers alone.
#pragma once

#include <utility>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/fragments.cuh"
#include "cuda/tile/panels.cuh"

namespace deltarule::detail::gpu {

inline constexpr int kGroupThreads = 128;
inline constexpr int kGroupRows = 64;

// Each warpgroup has a named barrier of its own. Barrier 0 is the whole block's.
__device__ __forceinline__ int group_barrier() { return 1 + (ptx::thread_index() >> 7); }
__device__ __forceinline__ void sync_group() { ptx::sync_threads(group_barrier(), kGroupThreads); }
// The same, without waiting for a special register.
__device__ __forceinline__ void sync_group(const Lane& lane) {
  ptx::sync_threads(1 + lane.group, kGroupThreads);
}

// Keeps the compiler from moving work on a tile across a fence or a wait.
template <int kColumns>
__device__ __forceinline__ void pin(Accumulator<kColumns>& tile) {
  // Not a loop, which nvcc 13.0 sometimes leaves rolled, with the tile in local memory.
  [&]<size_t... kEntries>(std::index_sequence<kEntries...>) {
    (ptx::pin(tile.entries[kEntries]), ...);
  }
  (std::make_index_sequence<kColumns / 2>{});
}

template <typename Element, int kCount>
__device__ __forceinline__ void pin(LeftFragment<Element> (&fragments)[kCount]) {
  ptx::pin(reinterpret_cast<uint32_t(&)[kCount][4]>(fragments));
}

// Waits for all but the last kPending groups of products. `results` are among the finished ones.
template <int kPending = 0, typename... Results>
__device__ __forceinline__ void await_products(Results&... results) {
  ptx::wgmma_wait<kPending>();
  (pin(results), ...);
}

// result = left right^T, for the first kColumns rows of `right`.
template <int kColumns, typename Element, int kSteps, int kRows>
__device__ __forceinline__ void issue_gemm_nt(Accumulator<kColumns>& result,
                                              const LeftFragment<Element> (&left)[kSteps],
                                              const Panels<kRows>& right) {
  static_assert(kColumns <= kRows);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if constexpr (kColumns == 32) {
      ptx::wgmma_64x32<Element>(result.entries, left[step].quarters[0], right.columns(step),
                                step > 0);
    } else if constexpr (kColumns == 128) {
      ptx::wgmma_64x128<Element, false>(result.entries, left[step].quarters[0], right.columns(step),
                                        step > 0);
    } else {
      ptx::wgmma_64x64<Element>(result.entries, left[step].quarters[0], right.columns(step),
                                step > 0);
    }
  }
}

// The same with both in shared memory, over their first 64 rows and kDepth columns.
template <typename Element, int kDepth, int kRows>
__device__ __forceinline__ void issue_gemm_nt(Accumulator<kGroupRows>& result,
                                              const Panels<kRows>& left,
                                              const Panels<kRows>& right) {
#pragma unroll
  for (int step = 0; step < kDepth / kBlock; ++step) {
    ptx::wgmma_64x64<Element>(result.entries, left.columns(step), right.columns(step), step > 0);
  }
}

// sum += left right, for the first kSteps times 16 rows of `right`.
template <int kColumns, typename Element, int kSteps, int kRows>
__device__ __forceinline__ void issue_gemm_nn(Accumulator<kColumns>& sum,
                                              const LeftFragment<Element> (&left)[kSteps],
                                              const Panels<kRows>& right) {
  static_assert(kSteps * kBlock <= kRows);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if constexpr (kColumns == 2 * kPanelColumns && kSteps * kBlock == 64) {
      ptx::wgmma_64x128<Element>(sum.entries, left[step].quarters[0], right.wide_rows(step));
    } else {
#pragma unroll
      for (int panel = 0; panel < kColumns / kPanelColumns; ++panel) {
        ptx::wgmma_64x64_rows<Element>(sum.template part<kPanelColumns>(panel).entries,
                                       left[step].quarters[0], right.rows(step, panel), true);
      }
    }
  }
}

}  // namespace deltarule::detail::gpu
