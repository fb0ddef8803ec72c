// Lists the chunks of a packed batch, whose lengths only the device can see.
#include "cuda/backward/common/work.cuh"
#include "cuda/tile/skipped_rows.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kThreads = 1024;

// Offsets that go back let sequences overlap and write the same slots. Whatever mixture that left,
// this makes each stretch a run of the batch's rows.
__device__ void confine_stretches(const Work& work) {
  const int chunks = work.plan.stretch_chunks;
  const auto tokens = static_cast<int>(work.problem.tokens);
  for (int slot = thread_index() * chunks; slot < work.plan.chunk_slots;
       slot += kThreads * chunks) {
    int row = work.plan.chunks[slot].first_row;
    for (int index = 0; index < chunks; ++index) {
      Chunk& chunk = work.plan.chunks[slot + index];
      chunk.rows = chunk.first_row == row ? min(chunk.rows, tokens - row) : 0;
      row += chunk.rows;
    }
  }
}

// One block.
__global__ void list_chunks(const __grid_constant__ Work work) {
  const Problem& problem = work.problem;
  for (int64_t slot = thread_index(); slot < work.plan.chunk_slots; slot += kThreads) {
    work.plan.chunks[slot] = {};
  }
  __syncthreads();
  // Each thread takes whole sequences if there are many, else a share of one.
  const int sharers = problem.sequences < 256 ? 32 : 1;
  int faults = 0;
  for (int64_t index = thread_index() / sharers; index < problem.sequences;
       index += kThreads / sharers) {
    const Sequence sequence = resolve_sequence(problem, index);
    report_faults(problem, sequence.faults);
    faults |= sequence.faults;
    for (int64_t done = thread_index() % sharers * kChunk; done < sequence.length;
         done += sharers * kChunk) {
      const int64_t left = sequence.length - done;
      work.plan.chunks[first_slot(work, sequence, index) + done / kChunk] = {
          0, static_cast<int>(sequence.first_row + done),
          static_cast<int>(left < kChunk ? left : kChunk)};
    }
  }
  if (__syncthreads_or(faults) != 0) {
    confine_stretches(work);
  }
}

}  // namespace

Status launch_list_chunks(const Work& work, const Queue& queue) {
  return gpu::launch(list_chunks, {.blocks = dim3(1), .threads = kThreads}, queue, work);
}

}  // namespace deltarule::detail::gpu::backward
