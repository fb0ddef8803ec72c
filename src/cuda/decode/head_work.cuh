// What a block of the head kernel works on.
#pragma once

#include <cstdint>

#include "core/drafts.hpp"
#include "cuda/decode/staging.cuh"
#include "cuda/ptx/grid.cuh"
#include "plan/serving.hpp"

namespace deltarule::detail::gpu {

// A block starts with a chain of tests for options, while memory waits. The common tiles therefore
// have a kernel for each common use, without the code for the rest.
enum class Uses : uint8_t { kLogAlone, kNoTrees, kAnything };

// One sequence's head, and the block's shared memory.
struct HeadWork {
  const Problem& problem;
  const HeadPlan& plan;
  const HeadTask& task;
  Uses uses;  // a constant of the kernel

  [[nodiscard]] __device__ __forceinline__ bool has_log() const {
    return uses == Uses::kLogAlone || problem.serving.log.takes_tokens();
  }
  [[nodiscard]] __device__ __forceinline__ bool has_tree() const {
    return uses == Uses::kAnything && problem.serving.parents.present();
  }
  [[nodiscard]] __device__ __forceinline__ bool has_convolution() const {
    return uses != Uses::kLogAlone && problem.serving.convolution.present();
  }
  [[nodiscard]] __device__ __forceinline__ bool has_norm() const {
    return uses != Uses::kLogAlone && problem.serving.norm.present();
  }

  static __device__ __forceinline__ float* shared(int offset) {
    return reinterpret_cast<float*>(ptx::dynamic_shared()) + offset;
  }
  [[nodiscard]] __device__ __forceinline__ int length() const {
    return static_cast<int>(task.sequence.length);
  }
  [[nodiscard]] __device__ __forceinline__ int padded_columns() const {
    return plan.record.decay - plan.record.value;
  }
  [[nodiscard]] __device__ __forceinline__ LogHeader* stored_header() const {
    return problem.serving.log.header(task.sequence.write_slot, task.head);
  }
  [[nodiscard]] __device__ __forceinline__ float* entry(int index) const {
    return shared(kLogHeaderFloats + index * plan.record.query);
  }
  [[nodiscard]] __device__ __forceinline__ float* record(int token) const {
    return shared(plan.tokens_at + token * plan.record.size);
  }
  [[nodiscard]] __device__ __forceinline__ float* outputs(int token) const {
    return shared(plan.outputs_at + token * padded_columns());
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t* lineages() const {
    return reinterpret_cast<uint32_t*>(shared(plan.lineages_at));
  }
  [[nodiscard]] __device__ __forceinline__ TokenPlace place(int token) const {
    return place_of(task.sequence, token, {task.head, task.key_head});
  }
};

// Shares `count` items among the block's warps.
template <typename Visit>
__device__ __forceinline__ void by_warps(int count, Visit visit) {
#pragma unroll 1
  for (int item = static_cast<int>(threadIdx.x / 32); item < count;
       item += static_cast<int>(blockDim.x / 32)) {
    visit(item);
  }
}

__device__ __forceinline__ Row row_in_shared(const float* row) {
  return {reinterpret_cast<const char*>(row), DELTARULE_F32};
}

}  // namespace deltarule::detail::gpu
