// What the two blocks of a head send each other for a chunk: first their parts of the norms and
// the Gram matrices, and then their finished panels. Both add the same two parts, so they solve the
// same system. A stage is consumed only when both are done with it, so a sender needs no other
// permission. A silent chunk has no queries.
#pragma once

#include "cuda/prefill/fused_sm90/prepare/channel_gram.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// By one thread.
template <typename Shape>
__device__ __forceinline__ void expect_parts(bool silent, const Stage<Shape>& stage) {
  constexpr int kTriangleBytes = kBlocks * (kBlocks + 1) / 2 * kBlock * kBlock * sizeof(float);
  stage.notes.exchanged.expect_bytes((silent ? 1 : 2) * kTriangleBytes +
                                     sizeof(stage.notes.decay.other_squares));
  stage.notes.exchanged.arrive();
}

// Calls visit(four entries, their place). A part waits where its block of T or P will be.
template <typename Shape, typename Visit>
__device__ __forceinline__ void for_each_part(Grams& grams, const Stage<Shape>& stage,
                                              const Lane& lane, const Visit& visit) {
  const auto visit_rows = [&](TokenSums& gram, Triangle& place) {
#pragma unroll
    for (int index = 0; index < kBlocks; ++index) {
      if (index == 0 || index <= lane.warp) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          visit(gram.half_block(2 * index + half),
                reinterpret_cast<std::byte*>(&place) + place.offset(index, half, lane));
        }
      }
    }
  };
  const bool silent = is_silent<Shape>(stage.notes.chunk);
  visit_rows(grams.keys, stage.solution.update);
  if (!silent) {
    visit_rows(grams.queries, stage.solution.readout);
  }
}

template <typename Shape>
__device__ __forceinline__ void send_parts(Grams& grams, const Stage<Shape>& stage,
                                           const Lane& lane) {
  for_each_part(grams, stage, lane, [&](const float* four, const std::byte* place) {
    other_block().store(ptx::shared_address(place), make_float4(four[0], four[1], four[2], four[3]),
                        stage.notes.exchanged);
  });
}

template <typename Shape>
__device__ __forceinline__ void add_parts(Grams& grams, const Stage<Shape>& stage,
                                          const Lane& lane) {
  stage.notes.exchanged.wait(stage.phase);
  for_each_part(grams, stage, lane, [](float* four, const std::byte* place) {
    const float4 part = *reinterpret_cast<const float4*>(place);
    four[0] += part.x;
    four[1] += part.y;
    four[2] += part.z;
    four[3] += part.w;
  });
}

// By one thread, before it hands the stage over.
template <typename Shape>
__device__ __forceinline__ void send_panels(const Stage<Shape>& stage) {
  const int panel = ptx::cluster_rank();
  ptx::Mbarrier& prepared = stage.notes.prepared;
  const bool silent = is_silent<Shape>(stage.notes.chunk);
  prepared.expect_bytes((silent ? 2 : 3) * sizeof(ChunkPanel) + sizeof(PanelDecay));
  other_block().copy(stage.tiles.erasers[panel], prepared);
  if (!silent) {
    other_block().copy(stage.tiles.queries[panel], prepared);
  }
  other_block().copy(stage.tiles.keys[panel], prepared);
  other_block().copy(stage.notes.decay.over_chunk[panel], prepared);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
