// The recurrence as written, on the resting state. It takes the chunks that the chunked form
// cannot: those with a positive log decay, or in which the state limit may act.
#pragma once

#include "cuda/ops/gates.cuh"
#include "cuda/prefill/two_pass/scan/sm80/resting_state.cuh"

namespace deltarule::detail::sm80 {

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
  return gpu::load_element(
      view.data, view.dtype,
      view.offset(slice.batch, slice.first_row + position, slice.head) + channel);
}

__device__ __forceinline__ float token_beta(const Problem& problem, const Slice& slice,
                                            int position, int channel) {
  const TokenView& beta = problem.beta;
  return beta.present() ? gpu::erase_gate(problem, token_value(beta, slice, position,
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
  return expf(gpu::log_decay(problem, raw, gpu::gate_rate(problem, gate_head),
                             gpu::load_parameter(problem.dt_bias, gate_head, channel)));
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

// A quad advances one column by one token.
__device__ __forceinline__ void advance_column(const Problem& problem, const Slice& slice,
                                               const RestingState& state,
                                               const TokenChannel* channels, int position,
                                               int column) {
  float stored = 0;
#pragma unroll 2
  for (int key = quad_lane(); key < problem.key_dim; key += 4) {
    stored += channels[key].erasing_key * (state.at(key, column) *= channels[key].decay);
  }
  const float update = written_value(problem, slice, position, column) - quad_sum(stored);

  float output = 0;
#pragma unroll 2
  for (int key = quad_lane(); key < problem.key_dim; key += 4) {
    const float entry = state.at(key, column) + channels[key].key * update;
    output += channels[key].query * entry;
    state.at(key, column) = clamped(problem, entry);
  }
  output = quad_sum(output);
  if (column < slice.columns && quad_lane() == 0) {
    gpu::store_element(slice.value_rows(problem.out, position).data, problem.out.dtype, column,
                       output);
  }
}

inline __device__ __noinline__ void run_tokens(const Problem& problem, const ScanShape& shape,
                                               Slice slice, int begin, int end) {
  const RestingState state(problem, shape);
  auto* channels = reinterpret_cast<TokenChannel*>(state.beside());
#pragma unroll 1
  for (int position = begin; position < end; ++position) {
    fill_channels(problem, slice, position, channels, thread_index(), thread_count(),
                  problem.key_dim);
    __syncthreads();
#pragma unroll 1
    for (int column = thread_index() / 4; column < shape.columns(); column += thread_count() / 4) {
      advance_column(problem, slice, state, channels, position, column);
    }
    __syncthreads();
  }
}

}  // namespace deltarule::detail::sm80
