// One token as the token loops of both scans take it: in fp32, after its norms and activations.
#pragma once

#include "cuda/ops/gates.cuh"
#include "cuda/prefill/two_pass/scan/slice.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

// One key channel of one token.
struct TokenChannel {
  float decay;
  float erasing_key;
  float key;
  float query;
};
static_assert(sizeof(TokenChannel) == kTokenVectors * sizeof(float));

__device__ __forceinline__ float token_value(const TokenView& view, const Slice& slice,
                                             int position, int channel) {
  return load_element(view.data, view.dtype,
                      view.offset(slice.batch, slice.first_row + position, slice.head) + channel);
}

__device__ __forceinline__ float token_beta(const Problem& problem, const Slice& slice,
                                            int position, int channel) {
  const TokenView& beta = problem.beta;
  return beta.present() ? erase_gate(problem, token_value(beta, slice, position,
                                                          beta.per_channel ? channel : 0))
                        : 1.0F;
}

__device__ __forceinline__ float token_decay(const Problem& problem, const Slice& slice,
                                             int position, int channel) {
  if (!problem.g.present()) {
    return 1.0F;
  }
  const int gate_head = problem.g.head_of(slice.head);
  const float raw = token_value(problem.g, slice, position, problem.g.per_channel ? channel : 0);
  return expf(log_decay(problem, raw, gate_rate(problem, gate_head),
                        load_parameter(problem.dt_bias, gate_head, channel)));
}

__device__ __forceinline__ float token_norm_factor(const Problem& problem, const TokenView& view,
                                                   const Slice& slice, int position) {
  if (!problem.l2_norm) {
    return 1.0F;
  }
  float square = 0;
#pragma unroll 1
  for (int channel = lane_index(); channel < problem.key_dim; channel += 32) {
    const float x = token_value(view, slice, position, channel);
    square += x * x;
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    square += __shfl_xor_sync(kFullWarp, square, distance);
  }
  return ptx::rsqrt(square + static_cast<float>(kL2NormEpsilon));
}

// Whole warps fill channels first, first + step, ... before `end`; those past the keys with zeros.
__device__ __forceinline__ void fill_channels(const Problem& problem, const Slice& slice,
                                              int position, TokenChannel* channels, int first,
                                              int step, int end) {
  const float key_scale = token_norm_factor(problem, problem.k, slice, position);
  const float query_scale =
      static_cast<float>(problem.scale) * token_norm_factor(problem, problem.q, slice, position);
#pragma unroll 1
  for (int channel = first; channel < end; channel += step) {
    channels[channel] = {};
    if (channel < problem.key_dim) {
      const float key = key_scale * token_value(problem.k, slice, position, channel);
      channels[channel] = {token_decay(problem, slice, position, channel),
                           key * token_beta(problem, slice, position, channel), key,
                           query_scale * token_value(problem.q, slice, position, channel)};
    }
  }
}

// w v in a column of the slice.
__device__ __forceinline__ float written_value(const Problem& problem, const Slice& slice,
                                               int position, int column) {
  if (column >= slice.columns) {
    return 0.0F;
  }
  const int channel = slice.first_column + column;
  return token_value(problem.v, slice, position, channel) *
         (problem.w.present() ? token_value(problem.w, slice, position, channel)
                              : token_beta(problem, slice, position, 0));
}

__device__ __forceinline__ float clamped(const Problem& problem, float entry) {
  const float limit = problem.state_limit;
  return limit > 0 && fabsf(entry) > limit ? copysignf(limit, entry) : entry;
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
