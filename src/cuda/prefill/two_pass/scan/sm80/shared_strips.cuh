// A run of chunks whose keys outgrow one warp's registers. Several warps share each strip, and
// since one tile of such rows fills shared memory, the operands take turns in it.
#pragma once

#include "cuda/prefill/two_pass/scan/chunk_steps.cuh"
#include "cuda/prefill/two_pass/scan/sm80/producer.cuh"
#include "cuda/prefill/two_pass/scan/sm80/strip.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

// Sums a product over the warps that share a strip; each of them gets the same bits.
__device__ __forceinline__ void sum_key_groups(const ScanShape& shape, const TokenTiles& own,
                                               TokenTiles& sum) {
  auto* partial = reinterpret_cast<float4*>(ptx::dynamic_shared() + shape.stage.partial_sums);
  const auto place = [partial](int warp, int tile) -> float4& {
    return partial[(warp * kTokenTiles + tile) * 32 + lane_index()];
  };
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    place(warp_index(), tile) = {own[tile][0], own[tile][1], own[tile][2], own[tile][3]};
    sum[tile][0] = sum[tile][1] = sum[tile][2] = sum[tile][3] = 0;
  }
  __syncthreads();
#pragma unroll 1
  for (int warp = warp_index() % shape.strips; warp < shape.state_warps(); warp += shape.strips) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const float4 term = place(warp, tile);
      sum[tile][0] += term.x;
      sum[tile][1] += term.y;
      sum[tile][2] += term.z;
      sum[tile][3] += term.w;
    }
  }
}

// As run_whole_strips. The first state warps are also the producers.
template <typename Element>
__device__ __forceinline__ int run_shared_strips(const Problem& problem, const Workspace& workspace,
                                                 const Slice& slice, const ChunkRun& run) {
  const ScanShape& shape = workspace.scan;

  const Producer<Element> producer(problem, workspace, slice, run, warp_index());
  const Stage<Element> stage(shape, 0, shape.keys());
  const Tile tile = stage.key_tile(shape.stage.erasing_keys);
  const int first_key = warp_index() / shape.strips * kGroupKeys;
  const int first_column = warp_index() % shape.strips * kStripColumns;
  const bool produces = warp_index() < kProducerWarps;
  const auto bring = [&](KeyOperand operand, auto load) {
    if (produces) {
      load();
      ptx::commit_copies();
      ptx::wait_copies<0>();
    }
    __syncthreads();
    if constexpr (kIsFloat<Element>) {
      if (produces && operand <= producer.last_operand()) {
        producer.template split<DELTARULE_MAX_HEAD_DIM>(stage, operand);
      }
      __syncthreads();
    }
  };
  Strip<Element, kGroupKeys> strip;
  strip.take({problem, shape}, first_key, first_column);
  __syncthreads();

  int chunk = 0;
#pragma unroll 1
  for (; chunk < run.chunks(); ++chunk) {
    TokenTiles values;
    TokenTiles product[1];
    TokenTiles outputs;
    TokenTiles stored;
    TokenTiles updates = {};
    bring(kQueries, [&] {
      producer.load_queries(stage, chunk);
      producer.load_record_and_values(stage, chunk);
    });
    strip.project({tile}, first_key, product);
    sum_key_groups(shape, product[0], outputs);
    bring(kErasingKeys, [&] { producer.load_erasing_keys(stage, chunk); });
    strip.project({tile}, first_key, product);
    load_written_values<Element>(problem, stage, first_column, values);
    sum_key_groups(shape, product[0], stored);
    subtract_stored(stage.record(), stored, values);
    multiply_triangle<kIsFloat<Element>>(stage.record().solve, values, updates);
    if (__syncthreads_or(stage.record().grows != 0 ||
                         (problem.state_limit > 0 && may_reach(problem.state_limit, strip.tiles,
                                                               stage.record(), updates))) != 0) {
      break;
    }
    if (first_key == 0) {
      write_outputs<Element>(stage, first_column, updates, outputs);
    }
    bring(kWritingKeys, [&] { producer.load_writing_keys(stage, chunk); });
    scale_tokens(updates, stage.record().carry, updates);
    strip.update(stage.decays(), tile, first_key, updates);
    if (produces) {
      producer.store_outputs(stage, chunk);
    }
    __syncthreads();
  }
  strip.put_back({problem, shape}, first_key, first_column);
  return chunk;
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
