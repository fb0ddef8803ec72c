// Lists the chunks of a packed or checkpointed batch, whose cuts only the device can see.
#include "core/sequence.hpp"
#include "cuda/prefill/two_pass/segments.cuh"
#include "cuda/prefill/two_pass/warp.cuh"
#include "cuda/prefill/two_pass/workspace.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {
namespace {

constexpr int kIndexThreads = 512;
constexpr int kIndexWarps = kIndexThreads / 32;

// The largest `end` of all earlier threads and calls. `running` carries it between calls.
__device__ int32_t largest_earlier(int32_t end, int32_t& running) {
  __shared__ int32_t warp_ends[kIndexWarps];
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    end = max(end, __shfl_up_sync(kFullWarp, end, distance));
  }
  const int32_t before = __shfl_up_sync(kFullWarp, end, 1);
  __syncthreads();
  if (lane_index() == 31) {
    warp_ends[warp_index()] = end;
  }
  __syncthreads();
  int32_t earlier = lane_index() == 0 ? running : max(running, before);
  for (int warp = 0; warp < kIndexWarps; ++warp) {
    earlier = warp < warp_index() ? max(earlier, warp_ends[warp]) : earlier;
    running = max(running, warp_ends[warp]);
  }
  return earlier;
}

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
  int32_t running_end = 0;
  for (int64_t first = 0; first < problem.sequences; first += kIndexThreads) {
    const int64_t index = first + thread_index();
    const Sequence sequence =
        index < problem.sequences ? resolve_sequence(problem, index) : Sequence{.skipped = true};
    const bool takes_rows = problem.cu_seqlens.present() && !sequence.skipped;
    const int32_t earlier_end = largest_earlier(
        takes_rows ? static_cast<int32_t>(sequence.first_row + sequence.length) : 0, running_end);
    if (!sequence.skipped) {
      workspace.first_chunks[index] =
          sequence.first_row < earlier_end
              ? kUnprepared
              : list_sequence(problem, index, sequence, workspace.chunk_table);
    }
  }
}

}  // namespace

Status launch_list_chunks(const Problem& problem, const Workspace& workspace, const Queue& queue) {
  return gpu::launch(list_chunks, {.blocks = 1, .threads = kIndexThreads}, queue, problem,
                     workspace);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
