// The short convolution of one channel.
#pragma once

#include <cstdint>

#include "core/histories.hpp"
#include "cuda/ops/gates.cuh"
#include "cuda/tile/row.cuh"

namespace deltarule::detail::gpu {

inline constexpr int kTaps = DELTARULE_MAX_CONV_WIDTH;

// A channel's last kTaps weights or inputs, oldest first, with zeros before those that there are.
struct Taps {
  float at[kTaps] = {};

  __device__ __forceinline__ void push(float input) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      at[tap] = tap + 1 < kTaps ? at[tap + 1] : input;
    }
  }
};

// Where a channel's tap 0 would lie. A view holds the taps from kTaps - view.columns on.
__device__ __forceinline__ int64_t first_tap(const ChannelView& view, int64_t offset, int channel) {
  return offset + channel * view.channel_stride + (view.columns - kTaps) * view.column_stride;
}

__device__ __forceinline__ Row taps_of(const ChannelView& view, int64_t offset, int channel) {
  return row_at(view.data, view.dtype, first_tap(view, offset, channel));
}

struct RawTaps {
  RawScalar at[kTaps];

  RawTaps() = default;
  // `row` is taps_of() the view.
  __device__ __forceinline__ RawTaps(const ChannelView& view, Row row, bool wanted) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap, row = row.from(view.column_stride)) {
      at[tap] = RawScalar(row, wanted && tap >= kTaps - view.columns);
    }
  }
  [[nodiscard]] __device__ __forceinline__ Taps values() const {
    return {{at[0].value(), at[1].value(), at[2].value(), at[3].value()}};
  }
};

__device__ __forceinline__ void store_history(const ChannelView& view, int64_t offset, int channel,
                                              const Taps& history) {
  with_element(view.dtype, [&]<typename Element>(Element) {
    Element* stored = static_cast<Element*>(view.data) + first_tap(view, offset, channel);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap, stored += view.column_stride) {
      if (tap >= kTaps - view.columns) {
        *stored = static_cast<Element>(history.at[tap]);
      }
    }
  });
}

struct Filter {
  Taps weights;
  float bias;

  [[nodiscard]] __device__ __forceinline__ float apply(const Taps& inputs, int width) const {
    float sum = bias;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      // Not a product with zero: what lies outside the width may be NaN.
      sum = tap >= kTaps - width ? fmaf(weights.at[tap], inputs.at[tap], sum) : sum;
    }
    return sum * sigmoid(sum);
  }
};

struct FilterRows {
  Row weights, bias;

  __device__ __forceinline__ FilterRows(const Convolution& convolution, int channel)
      : weights(taps_of(convolution.weight, 0, channel)),
        bias(row_at(convolution.bias.data, convolution.bias.dtype,
                    channel * convolution.bias.channel_stride)) {}
};

struct RawFilter {
  RawTaps weights;
  RawScalar bias;

  RawFilter() = default;
  __device__ __forceinline__ RawFilter(const Convolution& convolution, const FilterRows& rows,
                                       bool wanted)
      : weights(convolution.weight, rows.weights, wanted), bias(rows.bias, wanted) {}
  __device__ __forceinline__ RawFilter(const Convolution& convolution, int channel,
                                       bool wanted = true)
      : RawFilter(convolution, FilterRows(convolution, channel), wanted) {}

  [[nodiscard]] __device__ __forceinline__ Filter values() const {
    return {weights.values(), bias.value()};
  }
};

// Which of q, k and v a channel belongs to, and where in it.
struct InputChannel {
  enum Part : uint8_t { kQuery, kKey, kValue };

  int part;
  int head;
  int within;

  __device__ __forceinline__ static InputChannel number(const Problem& problem, int channel) {
    const int key_channels = problem.qk_heads * problem.key_dim;
    const int part = (channel >= key_channels ? 1 : 0) + (channel >= 2 * key_channels ? 1 : 0);
    const int in_part = channel - part * key_channels;
    const int width = part == kValue ? problem.value_dim : problem.key_dim;
    return {part, in_part / width, in_part % width};
  }
  [[nodiscard]] __device__ __forceinline__ int number(const Problem& problem) const {
    return part * problem.qk_heads * problem.key_dim +
           head * (part == kValue ? problem.value_dim : problem.key_dim) + within;
  }
  [[nodiscard]] __device__ __forceinline__ const TokenView& view(const Problem& problem) const {
    const TokenView& key_or_value = part == kKey ? problem.k : problem.v;
    return part == kQuery ? problem.q : key_or_value;
  }
  [[nodiscard]] __device__ __forceinline__ int64_t offset(const TokenView& view, int64_t batch,
                                                          int64_t row) const {
    return batch * view.batch_stride + row * view.token_stride + head * view.head_stride + within;
  }
};

// The input of a negative token.
__device__ __forceinline__ float earlier_input(const Taps& history, int64_t token) {
  float input = history.at[0];
#pragma unroll
  for (int tap = 1; tap < kTaps; ++tap) {
    input = token == tap - kTaps ? history.at[tap] : input;
  }
  return input;
}

}  // namespace deltarule::detail::gpu
