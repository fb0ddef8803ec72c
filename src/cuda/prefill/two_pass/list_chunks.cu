// Lists the chunks of a packed or checkpointed batch, whose cuts only the device can see.
#include "core/sequence.hpp"
#include "cuda/prefill/two_pass/list_pieces.cuh"
#include "cuda/prefill/two_pass/segments.cuh"
#include "cuda/prefill/two_pass/workspace.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/lanes.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {
namespace {

constexpr int kIndexThreads = 512;

// Leaves room for every cut that the earlier sequences can have, so needs no sum over them.
__device__ int32_t list_sequence(const Problem& problem, int64_t index, const Sequence& sequence,
                                 ChunkRows* table) {
  const auto first_chunk =
      static_cast<int32_t>((sequence.batch * problem.tokens + sequence.first_row) / kChunk +
                           index * (1 + problem.checkpoint_slots.columns));
  const auto first_row = static_cast<int32_t>(sequence.first_row);
  ChunkRows* entry = table + first_chunk;
  for (Segment segment; advance(problem, index, static_cast<int32_t>(sequence.length), segment);) {
    for (int32_t begin = segment.begin; begin < segment.end; begin += kChunk) {
      *entry++ = {sequence.batch, first_row + begin, min(kChunk, segment.end - begin)};
    }
  }
  return first_chunk;
}

__global__ __launch_bounds__(kIndexThreads) void list_chunks(
    const __grid_constant__ Problem problem, const __grid_constant__ Workspace workspace) {
  ptx::allow_next_grid();
  for (int64_t chunk = thread_index(); chunk < workspace.chunks; chunk += kIndexThreads) {
    workspace.chunk_table[chunk] = {};
  }
  __syncthreads();
  for (int64_t index = thread_index(); index < problem.sequences; index += kIndexThreads) {
    if (const Sequence sequence = resolve_sequence(problem, index); !sequence.skipped) {
      workspace.first_chunks[index] =
          list_sequence(problem, index, sequence, workspace.chunk_table);
    }
  }
  if (workspace.pieces.table != nullptr) {
    list_pieces(problem, workspace.pieces);
  }
}

}  // namespace

Status launch_list_chunks(const Problem& problem, const Workspace& workspace, const Queue& queue) {
  return gpu::launch(list_chunks, {.blocks = 1, .threads = kIndexThreads}, queue, problem,
                     workspace);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
