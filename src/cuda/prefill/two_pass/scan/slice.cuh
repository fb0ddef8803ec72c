// The part of the problem that one scan block owns: some value columns of one head of one sequence.
#pragma once

#include "core/sequence.hpp"
#include "cuda/prefill/two_pass/warp.cuh"
#include "cuda/prefill/two_pass/workspace.hpp"
#include "cuda/ptx/opaque.cuh"
#include "cuda/runtime/launch.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

struct Slice {
  int64_t batch;
  int64_t first_row;
  int head;
  int first_column;
  int columns;  // that exist

  [[nodiscard]] __device__ __forceinline__ Rows key_rows(const TokenView& view, int position,
                                                         int key_dim) const {
    return token_rows(view, batch, first_row + position, head, key_dim);
  }
  [[nodiscard]] __device__ __forceinline__ Rows value_rows(const TokenView& view,
                                                           int position) const {
    return token_rows(view, batch, first_row + position, head, columns, first_column);
  }
};

struct ScanTask {
  Sequence sequence;
  int32_t index;  // of the sequence
  int32_t head;
  int32_t part;  // of the head's columns

  [[nodiscard]] __device__ __forceinline__ int32_t length() const {
    return static_cast<int32_t>(sequence.length);
  }
  [[nodiscard]] __device__ __forceinline__ int32_t first_chunk(const Workspace& workspace) const {
    return workspace.first_chunks != nullptr ? workspace.first_chunks[index]
                                             : index * ceil_div(length(), kChunk);
  }
  [[nodiscard]] __device__ __forceinline__ Slice slice(const Problem& problem,
                                                       const ScanShape& shape) const {
    const int first_column = ptx::opaque(part) * shape.columns();
    return {sequence.batch, sequence.first_row, ptx::opaque(head), first_column,
            min(shape.columns(), problem.value_dim - first_column)};
  }
};

inline Grid scan_grid(const Problem& problem, const ScanShape& shape) {
  return {.blocks = static_cast<unsigned>(problem.sequences * problem.value_heads * shape.slices),
          .threads = static_cast<unsigned>(32 * shape.warps()),
          .shared_bytes = static_cast<size_t>(shape.shared_bytes),
          .overlaps_prior = true};
}

__device__ __forceinline__ ScanTask task_of_block(const Problem& problem, const ScanShape& shape) {
  const auto block = static_cast<int32_t>(blockIdx.x);
  const int32_t index = block / shape.slices / problem.value_heads;
  return {resolve_sequence(problem, index), index, block / shape.slices % problem.value_heads,
          block % shape.slices};
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
