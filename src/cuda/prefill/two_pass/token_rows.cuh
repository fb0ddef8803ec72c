// One head's rows of a token tensor, in global memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/views.hpp"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

// Measured in bytes.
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

// `channels` channels of one of the view's own heads, from `first_channel` and `first_row` on.
__device__ __forceinline__ Rows token_rows(const TokenView& view, int64_t batch, int64_t first_row,
                                           int head, int channels, int first_channel = 0) {
  const int bytes = element_bytes(view.dtype);
  return {static_cast<std::byte*>(view.data) +
              (batch * view.batch_stride + first_row * view.token_stride + head * view.head_stride +
               first_channel) *
                  bytes,
          view.token_stride * bytes, channels * bytes};
}

// Calls body(an element of the view), which is as wide as the keys' `Element`. A bf16 layer's
// convolved keys are fp16, and its other tensors are not.
template <typename Element, typename Body>
__device__ __forceinline__ void with_stored_type(const TokenView& view, const Body& body) {
  if constexpr (std::is_same_v<Element, Half>) {
    view.dtype == DELTARULE_BF16 ? body(Bf16{}) : body(Half{});
  } else {
    body(Element{});
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
