// Lists the chunks of a packed batch, whose lengths only the device can see.
#include <cub/warp/warp_scan.cuh>

#include "cuda/backward/common/work.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kThreads = 1024;

// These two orders only share out the work, so they need not be the same in every run.
__device__ __forceinline__ void order_sequences(const Work& work) {
  __shared__ int places[32];
  const auto for_sequences = [&](const auto& body) {
    for (int index = thread_index(); index < work.problem.sequences; index += kThreads) {
      // Two classes to each doubling of the chunks, which a float's leading bits give.
      const int64_t chunks = resolve_sequence(work.problem, index).length / kChunk + 1;
      const int rank = (__float_as_int(static_cast<float>(chunks)) - __float_as_int(1)) >> 22;
      body(index, places[max(31 - rank, 0)]);
    }
  };
  if (warp_index() == 0) {
    places[lane_index()] = 0;
  }
  __syncthreads();  // the counts are clear
  for_sequences([](int /*index*/, int& count) { atomicAdd(&count, 1); });
  __syncthreads();  // and complete
  if (warp_index() == 0) {
    __shared__ cub::WarpScan<int>::TempStorage storage;
    cub::WarpScan<int>(storage).ExclusiveSum(places[lane_index()], places[lane_index()]);
  }
  __syncthreads();  // each class knows its first place
  int32_t* order = work.plan.sequence_order;
  for_sequences([&](int index, int& place) { order[atomicAdd(&place, 1)] = index; });
  __syncthreads();  // the order is complete
  if (const float share = work.plan.scan.halving_share; thread_index() == 0 && share > 0) {
    const auto length = [&](int place) {
      return static_cast<float>(resolve_sequence(work.problem, order[place]).length);
    };
    // A second long one would only be pushed into a later wave.
    order[work.problem.sequences] =
        length(0) > fmaxf(share * static_cast<float>(work.problem.tokens), 2 * length(1)) ? 1 : 0;
  }
}

__device__ __forceinline__ void order_stretches(const Plan& plan) {
  __shared__ int placed;
  const auto stretches = static_cast<int>(plan.chunk_slots / 2);
  if (thread_index() == 0) {
    placed = 0;
  }
  for (int wanted = 2; wanted >= 0; --wanted) {
    __syncthreads();  // the chunks are listed, and longer stretches are placed
    for (int stretch = stretches - 1 - thread_index(); stretch >= 0; stretch -= kThreads) {
      const Chunk* chunks = plan.chunks + 2 * stretch;
      if (min(chunks[0].rows, 1) + min(chunks[1].rows, 1) == wanted) {
        plan.stretch_order()[atomicAdd(&placed, 1)] = wanted > 0 ? stretch : -1;
      }
    }
  }
}

// One block.
__global__ void list_chunks(const __grid_constant__ Work work) {
  const Problem& problem = work.problem;
  for (int64_t slot = thread_index(); slot < work.plan.chunk_slots; slot += kThreads) {
    work.plan.chunks[slot] = {};
  }
  __syncthreads();  // the table is clear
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
  order_sequences(work);
  if (work.plan.stretch_chunks == 2) {
    order_stretches(work.plan);
  }
}

}  // namespace

Status launch_list_chunks(const Work& work, const Queue& queue) {
  return gpu::launch(list_chunks, {.blocks = dim3(1), .threads = kThreads}, queue, work);
}

}  // namespace deltarule::detail::gpu::backward
