// The recurrence as written, on the resting state. It takes the chunks that the chunked form
// cannot: those with a positive log decay, or in which the state limit may act.
#pragma once

#include "cuda/prefill/two_pass/scan/sm80/resting_state.cuh"
#include "cuda/prefill/two_pass/scan/token_channels.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

// A quad advances one column by one token.
__device__ __forceinline__ void advance_column(const Problem& problem, const Slice& slice,
                                               const RestingState& state,
                                               const TokenChannel* channels, int position,
                                               int column, bool has_output) {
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
  if (has_output && column < slice.columns && quad_lane() == 0) {
    store_element(slice.value_rows(problem.out, position).data, problem.out.dtype, column, output);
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
    __syncthreads();  // the channels are filled
#pragma unroll 1
    for (int column = thread_index() / 4; column < shape.columns(); column += thread_count() / 4) {
      advance_column(problem, slice, state, channels, position, column, !shape.summarises);
    }
    __syncthreads();  // and read
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
