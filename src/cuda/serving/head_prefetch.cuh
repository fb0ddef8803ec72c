// Sends a later sequence's log and tokens on their way to L2. A block does nothing else until it has
// them, and from memory they would queue behind its state.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/serving/head_work.cuh"
#include "cuda/step/prefetch.cuh"

namespace deltarule::detail::gpu {

// A lane for each entry.
__device__ __forceinline__ void prefetch_log(const Problem& problem, const HeadPlan& plan,
                                             int64_t index, int head, int lane) {
  const LogView& log = problem.serving.log;
  if (!log.present() || lane >= plan.eager_entries) {
    return;
  }
  const int64_t slot = problem.read_slots.present() ? problem.read_slots.at(index) : index;
  if (!is_padding(problem, slot) && slot < problem.initial_state.slots) {
    const int header = lane == 0 ? kLogHeaderFloats : 0;
    ptx::prefetch_range(log.entry(log.header(slot, head), lane) - header,
                        sizeof(float) * (header + plan.record.query));
  }
}

// Four lanes for each tensor, and a cache line for each lane.
__device__ __forceinline__ void prefetch_tokens(const Problem& problem, int64_t index, Head head,
                                                int lane) {
  constexpr int kLineBytes = 128;
  const int tensor = lane / 4;
  const TokenView& key_side = tensor == 0 ? problem.q : tensor == 1 ? problem.k : problem.g;
  const TokenView& other = tensor == 3 ? problem.beta : tensor == 4 ? problem.v : problem.w;
  const TokenView& view = tensor < 3 ? key_side : other;
  const int channels = !view.per_channel ? 1 : tensor < 4 ? problem.key_dim : problem.value_dim;
  const int first = lane % 4 * kLineBytes / (view.dtype == DELTARULE_F32 ? 4 : 2);
  if (tensor > 5 || !view.present() || first >= channels) {
    return;
  }
  Sequence sequence;
  resolve_rows(problem, index, sequence);
  const char* line = place_of(sequence, 0, head).of(problem, view, first).data;
#pragma unroll 1
  for (int token = 0; token < min(sequence.length, int64_t{DELTARULE_MAX_DRAFTS}); ++token) {
    ptx::prefetch_l2(Row{line, view.dtype}.from(token * view.token_stride).data);
  }
}

// By the two warps before the last, which fetches the state.
__device__ __forceinline__ void prefetch_inputs_ahead(const Problem& problem, const HeadPlan& plan,
                                                      int64_t index, Head head) {
  const int64_t later = index + plan.prefetch.ahead;
  const auto from_end = static_cast<int>((blockDim.x - 1 - threadIdx.x) / 32);
  const auto lane = static_cast<int>(threadIdx.x % 32);
  if (later > index && later < problem.sequences) {
    if (from_end == 1) {
      prefetch_log(problem, plan, later, head.value, lane);
    } else if (from_end == 2) {
      prefetch_tokens(problem, later, head, lane);
    }
    __syncwarp();
  }
}

}  // namespace deltarule::detail::gpu
