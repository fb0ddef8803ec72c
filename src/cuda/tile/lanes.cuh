// A thread's place in its block, its warp and its warpgroup.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/opaque.cuh"

namespace deltarule::detail::gpu {

inline constexpr unsigned kFullWarp = 0xffffffffU;

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int thread_count() { return static_cast<int>(blockDim.x); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / 32); }
__device__ __forceinline__ int warp_count() { return static_cast<int>(blockDim.x / 32); }
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % 32); }

// A quad is four neighbouring lanes, which hold the same rows of a tensor-core block.
__device__ __forceinline__ int quad_index() { return lane_index() / 4; }
__device__ __forceinline__ int quad_lane() { return lane_index() % 4; }

// For a value on which a warp agrees. This tells the compiler so, and branches on it, and wgmma
// descriptors made from it, then stay in uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kFullWarp, value, 0); }
__device__ __forceinline__ bool uniform(bool value) { return __any_sync(kFullWarp, value) != 0; }

// The same indices as a value, for kernels that must control when they are recomputed.
struct Lane {
  int group;  // the warpgroup
  int warp;   // within it
  int index;

  __device__ __forceinline__ static Lane here() {
    const int warp = uniform(warp_index());
    return {warp >> 2, warp & 3, lane_index()};
  }
  // Hides the lane from the compiler, which would otherwise compute every address that follows
  // from it once, and keep them all in registers.
  [[nodiscard]] __device__ __forceinline__ Lane afresh() const {
    return {group, warp, ptx::lane_index()};
  }
  // The same for a lane that is held(). A special register is read behind the queue for shared
  // memory, so this is faster where a register can be spared.
  [[nodiscard]] __device__ __forceinline__ Lane again() const {
    return {group, warp, ptx::opaque(index)};
  }
  [[nodiscard]] __device__ __forceinline__ Lane held() const {
    return {group, warp, __shfl_sync(kFullWarp, index, index)};
  }
  [[nodiscard]] __device__ __forceinline__ int thread() const { return warp * 32 + index; }
  // Of its first entry in a block of accumulators.
  [[nodiscard]] __device__ __forceinline__ int row() const { return index >> 2; }
  [[nodiscard]] __device__ __forceinline__ int column() const { return (index & 3) * 2; }
};

}  // namespace deltarule::detail::gpu
