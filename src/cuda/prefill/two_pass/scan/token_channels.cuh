// One token as the token loops of both scans take it: in fp32, after its norms and activations.
#pragma once

#include "cuda/ops/token.cuh"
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

__device__ __forceinline__ Token token_of(const Slice& slice, int position) {
  return {slice.batch, slice.first_row + position, slice.head};
}

// Whole warps fill channels first, first + step, ... before `end`; those past the keys with zeros.
__device__ __forceinline__ void fill_channels(const Problem& problem, const Slice& slice,
                                              int position, TokenChannel* channels, int first,
                                              int step, int end) {
  const Token token = token_of(slice, position);
  const float key_scale = token.norm_factor(problem, problem.k);
  const float query_scale =
      static_cast<float>(problem.scale) * token.norm_factor(problem, problem.q);
#pragma unroll 1
  for (int channel = first; channel < end; channel += step) {
    channels[channel] = {};
    if (channel < problem.key_dim) {
      const float key = key_scale * token.of(problem.k)[channel];
      channels[channel] = {token.decay(problem, channel), key * token.beta(problem, channel), key,
                           query_scale * token.of(problem.q)[channel]};
    }
  }
}

// w v in a column of the slice.
__device__ __forceinline__ float written_value(const Problem& problem, const Slice& slice,
                                               int position, int column) {
  if (column >= slice.columns) {
    return 0.0F;
  }
  return token_of(slice, position).written(problem, slice.first_column + column);
}

__device__ __forceinline__ float clamped(const Problem& problem, float entry) {
  const float limit = problem.state_limit;
  return limit > 0 && fabsf(entry) > limit ? copysignf(limit, entry) : entry;
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
