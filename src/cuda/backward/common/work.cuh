// What every backward kernel is given, and how it finds its chunk.
#pragma once

#include "cuda/backward/common/blocks.cuh"
#include "cuda/runtime/launch.cuh"
#include "plan/backward.hpp"

namespace deltarule::detail::gpu::backward {

struct Work {
  Problem problem;
  Gradients gradients;
  Plan plan;
  // The kernel that prepares needs nothing of the one before it, and runs beside that.
  bool prepares_early = false;
};

// Ends a block that prepares. The scan needs both kernels, but waits only for this one.
__device__ __forceinline__ void outlast_prior_grid() {
  if (blockIdx.x == gridDim.x - 1) {
    ptx::wait_for_prior_grid();
  }
}

// Each is in the file of its name. These come before the scan, and the last after the
// gradients.
Status launch_list_chunks(const Work& work, const Queue& queue);
Status launch_copy_inputs(const Work& work, const Queue& queue);
Status launch_prepare_scalar(const Work& work, const Queue& queue);
Status launch_prepare_channels(const Work& work, const Queue& queue);
Status launch_sum_gates(const Work& work, const Queue& queue);

namespace sm80 {
Status launch_scan(const Work& work, const Queue& queue);
Status launch_scalar_gradients(const Work& work, const Queue& queue);
Status launch_channel_gradients(const Work& work, const Queue& queue);
}  // namespace sm80

namespace sm90 {
Status launch_scan(const Work& work, const Queue& queue);
Status launch_scalar_gradients(const Work& work, const Queue& queue);
Status launch_channel_gradients(const Work& work, const Queue& queue);
Status launch_write_gate_gradients(const Work& work, const Queue& queue);
}  // namespace sm90

// Of each sequence in a dense batch.
__device__ __forceinline__ int dense_slots(const Work& work) {
  const auto chunks = ceil_div<uint32_t>(static_cast<uint32_t>(work.problem.tokens), kChunk);
  return static_cast<int>(chunks + (chunks & (work.plan.stretch_chunks - 1)));
}

__device__ __forceinline__ Chunk find_chunk(const Work& work, int slot) {
  if (work.problem.cu_seqlens.present()) {
    return work.plan.chunks[slot];
  }
  const int first_row = slot % dense_slots(work) * kChunk;
  return {slot / dense_slots(work), first_row,
          max(0, min(kChunk, static_cast<int>(work.problem.tokens) - first_row))};
}

__device__ __forceinline__ int64_t first_slot(const Work& work, const Sequence& sequence,
                                              int64_t index) {
  const int chunks = work.plan.stretch_chunks;
  return work.problem.cu_seqlens.present()
             ? (sequence.first_row / kChunk & -chunks) + index * chunks
             : index * dense_slots(work);
}

// A block's chunk and head, in a grid of `heads` blocks for each chunk slot.
struct ChunkHead {
  int slot;
  int head;
  Chunk chunk;

  __device__ __forceinline__ ChunkHead(const Work& work, int heads, unsigned block = blockIdx.x)
      : slot(static_cast<int>(block / heads)),
        head(static_cast<int>(block % heads)),
        chunk(find_chunk(work, slot)) {}
};

inline Grid chunk_grid(const Work& work, int heads, int threads, int shared_bytes = 0) {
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

// Calls visit.operator()<the plan's planes>().
template <typename Visit>
auto with_planes(const Plan& plan, const Visit& visit) {
  if (plan.planes == 1) {
    return visit.template operator()<1>();
  }
  return plan.planes == 2 ? visit.template operator()<2>() : visit.template operator()<3>();
}

}  // namespace deltarule::detail::gpu::backward
