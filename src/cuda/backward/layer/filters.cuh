// What the gradients need of a thread's four channels of the convolution:
//
//     y = silu(z), z = bias + sum of weight * x, and for unit keys y / |y|
#pragma once

#include "cuda/backward/layer/runs.cuh"
#include "cuda/ops/convolution.cuh"
#include "cuda/ops/l2_norm.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu::backward {

// The last kTaps tokens' values, oldest first.
struct Window {
  Four at[kTaps] = {};

  __device__ __forceinline__ void push(const Four& values) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      at[tap] = tap + 1 < kTaps ? at[tap + 1] : values;
    }
  }
};

// Threads take the quads of q's heads, then k's, then v's.
struct InputQuad : Quad {
  int part;     // as in InputChannel
  int channel;  // the first, among all C

  __device__ __forceinline__ InputQuad(const Problem& problem, int thread) : Quad{} {
    const int key_threads = problem.qk_heads * ceil_div(problem.key_dim, kQuad);
    part = (thread >= key_threads ? 1 : 0) + (thread >= 2 * key_threads ? 1 : 0);
    const bool of_values = part == InputChannel::kValue;
    const int width = of_values ? problem.value_dim : problem.key_dim;
    const int within = thread - part * key_threads;
    head = within / ceil_div(width, kQuad);
    first = within % ceil_div(width, kQuad) * kQuad;
    count = of_values && head >= problem.value_heads ? 0 : min(kQuad, width - first);
    channel = InputChannel{part, head, first}.number(problem);
  }

  // One column of weights or of a history, counted back from the last, which is -1.
  [[nodiscard]] __device__ __forceinline__ int64_t offset(const ChannelView& view, int64_t slot,
                                                          int column) const {
    return view.offset(slot) + channel * view.channel_stride +
           (view.columns + column) * view.column_stride;
  }
  [[nodiscard]] __device__ __forceinline__ Four load(const ChannelView& view, int64_t slot,
                                                     int column) const {
    const bool exists = slot >= 0 && column >= -view.columns;
    return RawFour<false>(row_at(view.data, view.dtype, offset(view, slot, column)),
                          exists ? count : 0, view.channel_stride)
        .values();
  }
  __device__ __forceinline__ void store(const ChannelView& view, int64_t slot, int column,
                                        const Four& values) const {
    for_quad([&](int index) {
      if (index < count && column >= -view.columns) {
        store_element(view.data, view.dtype,
                      offset(view, slot, column) + index * view.channel_stride, values.at[index]);
      }
    });
  }
};

template <Access kAccess>
__device__ __forceinline__ Four input_at(const Problem& problem, const TokenView& view,
                                         const InputQuad& quad, const Sequence& sequence,
                                         int token) {
  return token >= 0 ? QuadCursor<kAccess>(view, quad, sequence, token).load(true).values()
                    : quad.load(problem.serving.convolution.state, sequence.read_slot, token);
}

// What the taps reach before `token`. A zero weight would not hide a NaN outside the width.
template <Access kAccess>
__device__ __forceinline__ Window window_before(const Problem& problem, const TokenView& view,
                                                const InputQuad& quad, const Sequence& sequence,
                                                int token) {
  Window window;
#pragma unroll
  for (int back = 1; back < kTaps; ++back) {
    if (back < problem.serving.convolution.weight.columns) {
      window.at[kTaps - back] = input_at<kAccess>(problem, view, quad, sequence, token - back);
    }
  }
  return window;
}

class QuadFilter {
 public:
  __device__ __forceinline__ QuadFilter(const Problem& problem, const InputQuad& quad)
      : bias_(quad.load(problem.serving.convolution.bias, 0, -1)) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      weights_[tap] = quad.load(problem.serving.convolution.weight, 0, tap - kTaps);
    }
  }

  // z's gradient, from that of the results. With kUnit it is by a whole warp, which holds one head.
  template <bool kUnit>
  [[nodiscard]] __device__ __forceinline__ Four d_sums(const Window& inputs, Four d_results) const {
    Four y, slopes;
    for_quad([&](int channel) {
      const float z = sum(inputs, channel);
      const float opening = sigmoid(z);
      y.at[channel] = z * opening;
      slopes.at[channel] = fmaf(y.at[channel], 1.0F - opening, opening);
    });
    if constexpr (kUnit) {
      float along = 0;
      for_quad([&](int channel) { along = fmaf(y.at[channel], d_results.at[channel], along); });
      const float factor = inverse_norm(warp_sum(add_squares(0.0F, y)));
      along = warp_sum(along) * factor * factor;
      for_quad([&](int channel) {
        d_results.at[channel] = fmaf(-along, y.at[channel], d_results.at[channel]) * factor;
      });
    }
    return four_of(
        [&](int channel) { return __fmul_rn(d_results.at[channel], slopes.at[channel]); });
  }

  // The gradient of the oldest token's input, from z's at that token and the three after it.
  [[nodiscard]] __device__ __forceinline__ Four d_inputs(const Window& d_sums) const {
    return four_of([&](int channel) {
      float total = 0;
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        total = fmaf(weights_[tap].at[channel], d_sums.at[kTaps - 1 - tap].at[channel], total);
      }
      return total;
    });
  }

 private:
  [[nodiscard]] __device__ __forceinline__ float sum(const Window& inputs, int channel) const {
    float total = bias_.at[channel];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      total = fmaf(weights_[tap].at[channel], inputs.at[tap].at[channel], total);
    }
    return total;
  }

  Four weights_[kTaps];
  Four bias_;
};

// For the kernels with a block for some columns of each sequence.
inline RowRuns by_sequence(const Problem& problem, const RowRuns& runs) {
  return {.column_blocks = runs.column_blocks, .count = static_cast<int32_t>(problem.sequences)};
}

}  // namespace deltarule::detail::gpu::backward
