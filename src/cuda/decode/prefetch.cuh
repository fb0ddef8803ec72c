// Sends what blocks will read on its way to L2. That is safe while the previous kernel may still
// write it, and so keeps memory busy between kernels and while blocks compute.
#pragma once

#include <cstdint>

#include "core/drafts.hpp"
#include "cuda/decode/row.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/screen/clashes.cuh"
#include "plan/step.hpp"

namespace deltarule::detail::gpu {

// An i32 or i64 index that may not be final yet. It goes round L1, so that it cannot linger there.
__device__ __forceinline__ int peek(const IndexView& view, int64_t row, int column = 0) {
  return __ldcg(low_word(view, row, column));
}

// The slot of initial_state that a sequence will probably read, or -1.
__device__ __forceinline__ int64_t likely_slot(const Problem& problem, int64_t index) {
  const int64_t slot = problem.read_slots.present() ? peek(problem.read_slots, index) : index;
  return is_padding(problem, slot) || slot >= problem.initial_state.slots ? -1 : slot;
}

// Where a sequence will probably start in starting_pool(), or -1.
__device__ __forceinline__ int64_t likely_start(const Problem& problem, int64_t index) {
  if (!problem.serving.resumes_token_state) {
    const int64_t slot = likely_slot(problem, index);
    return slot < 0 ? -1 : slot * problem.initial_state.slot_stride;
  }
  const int token = peek(problem.serving.accepted, index) - 1;
  if (token < 0 || token >= problem.token_state_count) {
    return -1;
  }
  const int64_t slot =
      problem.token_slots.present() ? peek(problem.token_slots, index, token) : index;
  return is_padding(problem, slot) || slot >= problem.token_states.slots
             ? -1
             : slot * problem.token_states.slot_stride + token * problem.token_state_stride;
}

// The block's last warp fetches a `part` of one head's state.
__device__ __forceinline__ void prefetch_state(const Problem& problem, int64_t index, int head,
                                               int part, uint32_t bytes) {
  if (threadIdx.x < blockDim.x - 32) {
    return;
  }
  const StateView& pool = starting_pool(problem);
  if (const int64_t start = likely_start(problem, index); start >= 0 && threadIdx.x % 32 == 0) {
    const Row state = row_at(pool.data, pool.dtype, start + head * pool.head_stride);
    ptx::prefetch_range(state.data + part * bytes, bytes);
  }
  __syncwarp();
}

// `index` is the block's sequence. This one comes before the wait for the previous kernel.
__device__ __forceinline__ void prefetch_if_first(const Problem& problem, const Prefetch& prefetch,
                                                  int64_t index, int head, int part) {
  if (index < prefetch.first) {
    prefetch_state(problem, index, head, part, prefetch.bytes);
  }
}

__device__ __forceinline__ void prefetch_ahead(const Problem& problem, const Prefetch& prefetch,
                                               int64_t index, int head, int part) {
  if (prefetch.ahead > 0 && index + prefetch.ahead < problem.sequences) {
    prefetch_state(problem, index + prefetch.ahead, head, part, prefetch.bytes);
  }
}

// A block needs its log's counts before it can ask for the entries, so they come further ahead than
// its state. The last warp but one fetches them.
__device__ __forceinline__ void prefetch_log_header(const Problem& problem,
                                                    const Prefetch& prefetch, int64_t index,
                                                    int head) {
  const int64_t later = index + prefetch.ahead + prefetch.ahead / 2;
  if (threadIdx.x / 32 + 2 != blockDim.x / 32 || later == index || later >= problem.sequences) {
    return;
  }
  if (const int64_t slot = likely_slot(problem, later); slot >= 0) {
    const auto* header = reinterpret_cast<const char*>(problem.serving.log.header(slot, head));
    ptx::prefetch_l2(header + threadIdx.x % 2 * 64);
  }
}

}  // namespace deltarule::detail::gpu
