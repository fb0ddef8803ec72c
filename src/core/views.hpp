// Type-erased views of the caller's tensors. Strides count elements; absent views have no dtype.
#pragma once

#include <cstdint>

#include "core/host_device.hpp"
#include "deltarule/deltarule.h"

namespace deltarule::detail {

DELTARULE_SHARED constexpr int element_bytes(int dtype) {
  if (dtype == DELTARULE_BF16 || dtype == DELTARULE_F16) {
    return 2;
  }
  if (dtype == DELTARULE_F64 || dtype == DELTARULE_I64) {
    return 8;
  }
  return dtype == DELTARULE_U8 ? 1 : 4;
}

template <typename Integer>
DELTARULE_SHARED constexpr Integer ceil_div(Integer count, Integer unit) {
  return (count + unit - 1) / unit;
}

// [batch, token, head] or [batch, token, head, channel].
struct TokenView {
  void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int32_t heads = 1;
  int32_t head_divisor = 1;  // value heads that share one of these when grouped; 1 when tiled
  int32_t dtype = 0;
  bool per_channel = false;

  [[nodiscard]] DELTARULE_SHARED bool present() const { return dtype != 0; }
  [[nodiscard]] DELTARULE_SHARED int32_t head_of(int32_t value_head) const {
    return static_cast<int32_t>(static_cast<uint32_t>(value_head) /
                                static_cast<uint32_t>(head_divisor) % static_cast<uint32_t>(heads));
  }
  [[nodiscard]] DELTARULE_SHARED int64_t offset(int64_t batch, int64_t row,
                                                int32_t value_head) const {
    return batch * batch_stride + row * token_stride + head_of(value_head) * head_stride;
  }
};

// Value head number `index` of those that share `head` of `view`.
DELTARULE_SHARED int32_t sibling_head(const TokenView& view, int32_t head, int32_t index) {
  return view.head_divisor > 1 ? head * view.head_divisor + index : head + index * view.heads;
}

// [slot, head, K, V] or [slot, head, V, K]: the last axis has stride 1.
struct StateView {
  void* data = nullptr;
  int64_t slots = 0;
  int64_t slot_stride = 0;
  int64_t head_stride = 0;
  int64_t key_stride = 0;
  int64_t value_stride = 0;
  int32_t dtype = 0;
  const uint32_t* rounding_seed = nullptr;  // only for 16 bits; null rounds to nearest

  [[nodiscard]] DELTARULE_SHARED bool present() const { return dtype != 0; }
  [[nodiscard]] DELTARULE_SHARED int64_t offset(int64_t slot, int32_t head) const {
    return slot * slot_stride + head * head_stride;
  }
};

// [row] (columns == 0) or [row, column].
struct IndexView {
  const void* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int32_t columns = 0;
  int32_t dtype = 0;

  [[nodiscard]] DELTARULE_SHARED bool present() const { return dtype != 0; }
  [[nodiscard]] DELTARULE_SHARED int64_t at(int64_t row, int64_t column = 0) const {
    const int64_t index = row * row_stride + column * column_stride;
    if (dtype == DELTARULE_I32) {
      return static_cast<const int32_t*>(data)[index];
    }
    if (dtype == DELTARULE_I64) {
      return static_cast<const int64_t*>(data)[index];
    }
    return static_cast<const uint8_t*>(data)[index];
  }
};

// [head] (channel_stride == 0) or [head, channel].
struct ParameterView {
  const void* data = nullptr;
  int64_t head_stride = 0;
  int64_t channel_stride = 0;
  int32_t dtype = 0;

  [[nodiscard]] DELTARULE_SHARED bool present() const { return dtype != 0; }
};

}  // namespace deltarule::detail
