// The convolution inside the head kernel: a thread takes one channel down all of the tokens.
#pragma once

#include "cuda/decode/head_work.cuh"
#include "cuda/decode/layer.cuh"
#include "cuda/ptx/cluster_barrier.cuh"

namespace deltarule::detail::gpu {

// An item counts the head's v channels, then its k channels, then its q channels.
struct HeadChannel {
  int item;
  bool is_value;
  bool is_query;
  int within;

  __device__ __forceinline__ HeadChannel(const Problem& problem, int ordinal)
      : item(ordinal),
        is_value(item < problem.value_dim),
        is_query(item >= problem.value_dim + problem.key_dim),
        within(is_value ? item : item - problem.value_dim - (is_query ? problem.key_dim : 0)) {}

  [[nodiscard]] __device__ __forceinline__ InputChannel input(const HeadWork& work) const {
    const Problem& problem = work.problem;
    const int key_channels = problem.qk_heads * problem.key_dim;
    const int head = is_value ? work.task.head : work.task.key_head;
    const int first = is_value ? 2 * key_channels + head * problem.value_dim
                               : (is_query ? 0 : key_channels) + head * problem.key_dim;
    const TokenView& query_or_key = is_query ? problem.q : problem.k;
    return {first + within, is_value ? problem.v : query_or_key, work.task.sequence.batch, head,
            within};
  }
  [[nodiscard]] __device__ __forceinline__ int place_in(const RecordLayout& layout) const {
    const int key_row = is_query ? layout.query : RecordLayout::kKey;
    return (is_value ? layout.value : key_row) + within;
  }
  [[nodiscard]] __device__ __forceinline__ Taps& history(const HeadWork& work) const {
    return reinterpret_cast<Taps*>(HeadWork::shared(work.plan.histories_at))[item];
  }
};

// Leaves the convolved q, k and v in their rows of the records, and the next histories in shared
// memory.
__device__ __forceinline__ void convolve_tokens(const HeadWork& work) {
  const Problem& problem = work.problem;
  const Convolution& convolution = problem.serving.convolution;
  const int channels = problem.value_dim + 2 * problem.key_dim;
  const int threads = static_cast<int>(blockDim.x);
  const auto finish = [&](const HeadChannel& channel, const ChannelStart& start) {
    const int place = channel.place_in(work.plan.record);
    channel.history(work) =
        start.convolve(convolution, work.task.sequence, work.length(),
                       [&](int token, float value) { work.record(token)[place] = value; });
  };
  // Two at a time, so that the usual sizes wait for memory once.
#pragma unroll 1
  for (int item = static_cast<int>(threadIdx.x); item < channels; item += 2 * threads) {
    const HeadChannel first(problem, item);
    const HeadChannel second(problem, item + threads);
    const ChannelStart first_start(convolution, work.task.sequence, first.input(work));
    const ChannelStart second_start(convolution, work.task.sequence, second.input(work),
                                    second.item < channels);
    finish(first, first_start);
    if (second.item < channels) {
      finish(second, second_start);
    }
  }
  __syncthreads();
}

// Tells the heads that share this one's q and k that it has read their histories.
__device__ __forceinline__ void release_histories(const HeadWork& work) {
  if (work.plan.cluster_heads > 1) {
    ptx::arrive_in_cluster();
  }
}

// Follows release_histories().
__device__ __forceinline__ void store_histories(const HeadWork& work) {
  const Problem& problem = work.problem;
  if (work.plan.cluster_heads > 1) {
    ptx::wait_for_cluster();
  }
  if (!work.plan.stores_history || work.task.sequence.write_slot < 0) {
    return;
  }
  const bool owns_keys = blockIdx.x % work.plan.cluster_heads == 0;
  const int channels = problem.value_dim + (owns_keys ? 2 * problem.key_dim : 0);
#pragma unroll 1
  for (int item = static_cast<int>(threadIdx.x); item < channels;
       item += static_cast<int>(blockDim.x)) {
    const HeadChannel channel(problem, item);
    const Taps history = channel.history(work);
    store_history(problem.serving.convolution.state, work.task.sequence.write_slot,
                  channel.input(work).index, history);
  }
}

}  // namespace deltarule::detail::gpu
