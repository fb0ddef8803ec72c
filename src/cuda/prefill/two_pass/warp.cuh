// A thread's place in its warp, in the terms of tensor-core fragments.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/views.hpp"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

// fp32 inputs get split operands.
template <typename Element>
inline constexpr bool kIsFloat = std::is_same_v<Element, float>;

// Two neighbouring elements, as memory holds them.
template <typename Element>
using PairIn = std::conditional_t<kIsFloat<Element>, float2, uint32_t>;

template <typename Element>
__device__ __forceinline__ float2 widen(PairIn<Element> pair) {
  if constexpr (kIsFloat<Element>) {
    return pair;
  } else {
    return unpack<Element>(pair);
  }
}

template <typename Element>
__device__ __forceinline__ PairIn<Element> narrow(float first, float second) {
  if constexpr (kIsFloat<Element>) {
    return {first, second};
  } else {
    return pack<Element>(first, second);
  }
}

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int thread_count() { return static_cast<int>(blockDim.x); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / 32); }
__device__ __forceinline__ int warp_count() { return static_cast<int>(blockDim.x / 32); }
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % 32); }

// An accumulator's element i is at row quad_index() + 8 (i / 2), column 2 quad_lane() + i % 2.
__device__ __forceinline__ int quad_index() { return lane_index() / 4; }
__device__ __forceinline__ int quad_lane() { return lane_index() % 4; }

__device__ __forceinline__ float quad_sum(float x) {
  x += __shfl_xor_sync(kFullWarp, x, 1);
  return x + __shfl_xor_sync(kFullWarp, x, 2);
}

__device__ __forceinline__ float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kFullWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kFullWarp, x, 2));
}

// Rows in global memory, measured in bytes.
struct Rows {
  std::byte* data = nullptr;
  int64_t stride = 0;
  int width = 0;

  [[nodiscard]] __device__ __forceinline__ std::byte* row(int index) const {
    return data + index * stride;
  }
  [[nodiscard]] __device__ __forceinline__ Rows from_row(int index) const {
    return {row(index), stride, width};
  }
  // Whether every row is whole, aligned pieces of this size.
  [[nodiscard]] __device__ __forceinline__ bool is_made_of(uint32_t bytes) const {
    return static_cast<uint32_t>(reinterpret_cast<uintptr_t>(data) | stride | width) % bytes == 0;
  }
};

// `channels` channels of one head, from `first_channel` and `first_row` on.
__device__ __forceinline__ Rows token_rows(const TokenView& view, int64_t batch, int64_t first_row,
                                           int head, int channels, int first_channel = 0) {
  const int bytes = element_bytes(view.dtype);
  return {static_cast<std::byte*>(view.data) +
              (view.offset(batch, first_row, head) + first_channel) * bytes,
          view.token_stride * bytes, channels * bytes};
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
