// What every backward kernel is given, and how it finds its chunk.
#pragma once

#include "cuda/backward/blocks.cuh"
#include "cuda/launch.cuh"
#include "plan/backward.hpp"

namespace deltarule::detail::backward {

struct Work {
  Problem problem;
  Gradients gradients;
  Plan plan;
};

// In the order that they run.
Status launch_index(const Work& work, const gpu::Queue& queue);
Status launch_copies(const Work& work, const gpu::Queue& queue);
Status launch_scalar_prepare(const Work& work, const gpu::Queue& queue);
Status launch_channel_prepare(const Work& work, const gpu::Queue& queue);
Status launch_scans(const Work& work, const gpu::Queue& queue);
Status launch_clear(const Work& work, const gpu::Queue& queue);
Status launch_scalar_gradients(const Work& work, const gpu::Queue& queue);
Status launch_channel_gradients(const Work& work, const gpu::Queue& queue);
Status launch_sums(const Work& work, const gpu::Queue& queue);

__device__ __forceinline__ Chunk find_chunk(const Work& work, int slot) {
  if (work.problem.cu_seqlens.present()) {
    return work.plan.chunks[slot];
  }
  const auto tokens = static_cast<uint32_t>(work.problem.tokens);
  const auto chunks = static_cast<int>(ceil_div<uint32_t>(tokens, kChunk));
  const int first_row = slot % chunks * kChunk;
  return {slot / chunks, first_row, min(kChunk, static_cast<int>(tokens) - first_row)};
}

__device__ __forceinline__ int64_t first_slot(const Problem& problem, const Sequence& sequence,
                                              int64_t index) {
  return problem.cu_seqlens.present() ? sequence.first_row / kChunk + index
                                      : index * ceil_div<int64_t>(problem.tokens, kChunk);
}

// A block's chunk and head, in a grid of `heads` blocks for each chunk slot.
struct ChunkHead {
  int slot;
  int head;
  Chunk chunk;

  __device__ __forceinline__ ChunkHead(const Work& work, int heads)
      : slot(static_cast<int>(blockIdx.x / heads)),
        head(static_cast<int>(blockIdx.x % heads)),
        chunk(find_chunk(work, slot)) {}
};

inline gpu::Grid chunk_grid(const Work& work, int heads, int threads, int shared_bytes = 0) {
  return {.blocks = dim3(static_cast<unsigned>(work.plan.chunk_slots * heads)),
          .threads = static_cast<unsigned>(threads),
          .shared_bytes = static_cast<size_t>(shared_bytes)};
}

__device__ __forceinline__ int64_t record_of(const Work& work, int64_t slot, int value_head) {
  return slot * work.problem.value_heads + value_head;
}

__device__ __forceinline__ ScanScales& scan_scales_of(const Plan& plan, int64_t record) {
  return *reinterpret_cast<ScanScales*>(plan.scan_scales + record * plan.scan_scale_count());
}

__device__ __forceinline__ float* decays_of(ScanScales& scales) {
  return reinterpret_cast<float*>(&scales + 1);
}

}  // namespace deltarule::detail::backward
