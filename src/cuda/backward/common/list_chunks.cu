// Lists the chunks of a packed batch, whose lengths only the device can see.
#include "cuda/backward/common/work.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kThreads = 1024;

// One block.
__global__ void list_chunks(const __grid_constant__ Work work) {
  const Problem& problem = work.problem;
  for (int64_t slot = thread_index(); slot < work.plan.chunk_slots; slot += kThreads) {
    work.plan.chunks[slot] = {};
  }
  __syncthreads();
  // Each thread takes whole sequences if there are many, else a share of one.
  const int sharers = problem.sequences < 256 ? 32 : 1;
  for (int64_t index = thread_index() / sharers; index < problem.sequences;
       index += kThreads / sharers) {
    const Sequence sequence = resolve_sequence(problem, index);
    for (int64_t done = thread_index() % sharers * kChunk; done < sequence.length;
         done += sharers * kChunk) {
      const int64_t left = sequence.length - done;
      work.plan.chunks[first_slot(work, sequence, index) + done / kChunk] = {
          0, static_cast<int>(sequence.first_row + done),
          static_cast<int>(left < kChunk ? left : kChunk)};
    }
  }
}

}  // namespace

Status launch_list_chunks(const Work& work, const Queue& queue) {
  return gpu::launch(list_chunks, {.blocks = dim3(1), .threads = kThreads}, queue, work);
}

}  // namespace deltarule::detail::gpu::backward
