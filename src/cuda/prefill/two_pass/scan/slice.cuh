// The part of the problem that one scan block owns: some value columns of one head of one sequence.
#pragma once

#include "core/sequence.hpp"
#include "cuda/prefill/two_pass/token_rows.cuh"
#include "cuda/prefill/two_pass/workspace.hpp"
#include "cuda/ptx/opaque.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/lanes.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

struct Slice {
  int64_t batch;
  int64_t first_row;
  int head;
  int first_column;
  int columns;  // that have values; not positive among the columns of a summary's M

  [[nodiscard]] __device__ __forceinline__ Rows key_rows(const Workspace& workspace,
                                                         KeyOperand operand, int position,
                                                         int key_dim) const {
    return token_rows(workspace.rows_of(operand), batch, first_row + position,
                      workspace.key_head(head), key_dim);
  }
  // Of v or the output.
  [[nodiscard]] __device__ __forceinline__ Rows value_rows(const TokenView& view,
                                                           int position) const {
    return token_rows(view, batch, first_row + position, head, columns, first_column);
  }
  [[nodiscard]] __device__ __forceinline__ Rows write_gate_rows(const Problem& problem,
                                                                const Workspace& workspace,
                                                                int position) const {
    return token_rows(problem.w, batch, first_row + position, workspace.write_gate_head(head),
                      columns, first_column);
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

inline Grid scan_grid(const Problem& problem, const Workspace& workspace) {
  const ScanShape& shape = workspace.scan;
  return {
      .blocks = static_cast<unsigned>(workspace.pieces.count * problem.value_heads * shape.slices),
      .threads = static_cast<unsigned>(32 * shape.warps()),
      .shared_bytes = static_cast<size_t>(shape.shared_bytes),
      .overlaps_prior = true};
}

// Its sequence's number too, where nothing is cut.
__device__ __forceinline__ int32_t piece_of_block(const Workspace& workspace) {
  return static_cast<int32_t>(
      workspace.value_heads.quotient(workspace.slices.quotient(blockIdx.x)));
}

__device__ __forceinline__ ScanTask task_of_block(const Problem& problem,
                                                  const Workspace& workspace, int32_t sequence) {
  return {
      resolve_sequence(problem, sequence), sequence,
      static_cast<int32_t>(workspace.value_heads.remainder(workspace.slices.quotient(blockIdx.x))),
      static_cast<int32_t>(workspace.slices.remainder(blockIdx.x))};
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
