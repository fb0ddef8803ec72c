// The short convolution of one channel, and the gated norm of one row.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"
#include "cuda/decode/staging.cuh"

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

// Where a channel's tap lies, for the taps from kTaps - view.columns on.
__device__ __forceinline__ int64_t tap_offset(const ChannelView& view, int64_t slot, int channel,
                                              int tap) {
  return view.offset(slot, channel) + (tap - kTaps + view.columns) * view.column_stride;
}

struct RawTaps {
  RawScalar at[kTaps];

  // A negative slot gives zeros.
  __device__ __forceinline__ RawTaps(const ChannelView& view, int64_t slot, int channel) {
    Row row = row_at(view.data, view.dtype, tap_offset(view, slot, channel, 0));
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap, row = row.from(view.column_stride)) {
      at[tap] = RawScalar(row, slot >= 0 && tap >= kTaps - view.columns);
    }
  }
  [[nodiscard]] __device__ __forceinline__ Taps values() const {
    return {{at[0].value(), at[1].value(), at[2].value(), at[3].value()}};
  }
};

__device__ __forceinline__ void store_history(const ChannelView& state, int64_t slot, int channel,
                                              const Taps& history) {
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    if (tap >= kTaps - state.columns) {
      store_element(state.data, state.dtype, tap_offset(state, slot, channel, tap),
                    history.at[tap]);
    }
  }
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

struct RawFilter {
  RawTaps weights;
  RawScalar bias;

  // A negative channel gives zeros.
  __device__ __forceinline__ RawFilter(const Convolution& convolution, int channel)
      : weights(convolution.weight, min(channel, 0), channel),
        bias(row_at(convolution.bias.data, convolution.bias.dtype,
                    convolution.bias.offset(0, channel)),
             channel >= 0) {}

  [[nodiscard]] __device__ __forceinline__ Filter values() const {
    return {weights.values(), bias.value()};
  }
};

// One of the C channels, down the tokens of one batch entry.
struct InputChannel {
  int index;
  Row first;  // at row 0
  int64_t token_stride;

  __device__ __forceinline__ InputChannel(int channel, const TokenView& view, int64_t batch,
                                          int head, int channel_in_head)
      : index(channel),
        first(row_at(view.data, view.dtype,
                     batch * view.batch_stride + head * view.head_stride + channel_in_head)),
        token_stride(view.token_stride) {}

  [[nodiscard]] __device__ __forceinline__ Row at(int64_t row) const {
    return first.from(row * token_stride);
  }
};

// One channel at the start of a sequence. Constructing it issues the loads.
class ChannelStart {
 public:
  __device__ __forceinline__ ChannelStart(const Convolution& convolution, const Sequence& sequence,
                                          const InputChannel& channel, bool exists = true)
      : channel_(channel),
        filter_(convolution, exists ? channel.index : -1),
        history_(convolution.state, exists ? sequence.read_slot : -1, channel.index),
        input_(channel.at(sequence.first_row), exists && sequence.length > 0) {}

  // Calls emit(token, convolved) for the first `count` tokens, and returns the history after them.
  template <typename Emit>
  __device__ __forceinline__ Taps convolve(const Convolution& convolution, const Sequence& sequence,
                                           int count, Emit emit) const {
    const Filter filter = filter_.values();
    Taps inputs = history_.values();
    RawScalar next = input_;
#pragma unroll 1
    for (int token = 0; token < count; ++token) {
      inputs.push(next.value());
      next = RawScalar(channel_.at(sequence.first_row + token + 1), token + 1 < count);
      emit(token, filter.apply(inputs, convolution.weight.columns));
    }
    return inputs;
  }

 private:
  InputChannel channel_;
  RawFilter filter_;
  RawTaps history_;
  RawScalar input_;
};

// One warp writes the normalised, gated `source` to its place in `out`, which it may be.
template <bool kVectorised>
__device__ __forceinline__ void write_gated_norm(const Problem& problem, const TokenPlace& place,
                                                 const Row& source) {
  using Raw = RawFour<kVectorised>;
  const GatedNorm& norm = problem.serving.norm;
  const int first = first_channel_of_lane();
  const int count = problem.value_dim - first;
  const Row gate_row = place.of(problem, norm.gate, first);
  const Row weight_row = row_at(norm.weight.data, norm.weight.dtype, first);
  // The first span, usually the only one, stays in registers.
  Raw raw_gates(gate_row, count);
  Raw raw_weights(weight_row, count);
  Four values = Raw(source.from(first), count).values();
  float squares = add_squares(0.0F, values);
#pragma unroll 1
  for (int base = kChannelsPerWarp; base < count; base += kChannelsPerWarp) {
    squares = add_squares(squares, Raw(source.from(first + base), count - base).values());
  }
  const float factor =
      ptx::rsqrt(fmaf(sum_over_warp(squares),
                      ptx::reciprocal(static_cast<float>(problem.value_dim)), norm.epsilon));
  const int64_t output = place.offset(problem, problem.out) + first;
#pragma unroll 1
  for (int base = 0; base < count; base += kChannelsPerWarp) {
    if (base > 0) {
      values = Raw(source.from(first + base), count - base).values();
      raw_gates = {gate_row.from(base), count - base};
      raw_weights = {weight_row.from(base), count - base};
    }
    const Four gates = raw_gates.values();
    const Four weights = raw_weights.values();
    const Four results = four_of([&](int index) {
      const float raw = gates.at[index];
      const float gate = sigmoid(raw) * (norm.activation == DELTARULE_NORM_SILU ? raw : 1.0F);
      const float weight = norm.weight.present() ? weights.at[index] : 1.0F;
      // The zeros of a skipped row stay zeros, whatever its gates hold.
      return values.at[index] == 0.0F ? 0.0F : values.at[index] * factor * weight * gate;
    });
    store_elements<kVectorised>(problem.out.data, problem.out.dtype, output + base, results,
                                count - base);
  }
}

}  // namespace deltarule::detail::gpu
