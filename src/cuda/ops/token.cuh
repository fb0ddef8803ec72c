// Reads one token straight from the caller's tensors, in fp32, for the prefills' token loops.
#pragma once

#include "cuda/ops/gates.cuh"
#include "cuda/ops/l2_norm.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu {

// One token's channels in one tensor.
struct ChannelRow {
  const TokenView& view;
  int64_t offset;

  __device__ __forceinline__ float operator[](int channel) const {
    return load_element(view.data, view.dtype, offset + channel);
  }
};

// One token of one value head.
struct Token {
  int64_t batch;
  int64_t row;
  int head;

  [[nodiscard]] __device__ __forceinline__ ChannelRow of(const TokenView& view) const {
    return {view, view.offset(batch, row, head)};
  }

  // b, and exp(g). A scalar gate fills every channel, and an absent one is 1.
  [[nodiscard]] __device__ __forceinline__ float beta(const Problem& problem, int channel) const {
    const TokenView& view = problem.beta;
    return view.present() ? erase_gate(problem, of(view)[view.per_channel ? channel : 0]) : 1.0F;
  }
  [[nodiscard]] __device__ __forceinline__ float decay(const Problem& problem, int channel) const {
    if (!problem.g.present()) {
      return 1.0F;
    }
    const int gate_head = problem.g.head_of(head);
    return expf(channel_log_decay(problem, of(problem.g)[problem.g.per_channel ? channel : 0],
                                  gate_head, channel));
  }

  // w v
  [[nodiscard]] __device__ __forceinline__ float written(const Problem& problem, int column) const {
    return of(problem.v)[column] * (problem.w.present() ? of(problem.w)[column] : beta(problem, 0));
  }

  // The l2_factor of q or k. By a whole warp.
  [[nodiscard]] __device__ __forceinline__ float norm_factor(const Problem& problem,
                                                             const TokenView& view) const {
    if (!problem.l2_norm) {
      return 1.0F;
    }
    float squares = 0;
#pragma unroll 1
    for (int channel = lane_index(); channel < problem.key_dim; channel += 32) {
      const float x = of(view)[channel];
      squares += x * x;
    }
    return inverse_norm(warp_sum(squares));
  }
};

}  // namespace deltarule::detail::gpu
