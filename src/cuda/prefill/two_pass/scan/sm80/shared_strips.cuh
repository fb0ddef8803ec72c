// A run of chunks whose keys outgrow one warp's registers. Several warps share each strip, and
// since one tile of such rows fills shared memory, the operands take turns in it.
#pragma once

#include "cuda/prefill/two_pass/scan/chunk_steps.cuh"
#include "cuda/prefill/two_pass/scan/sm80/producer.cuh"
#include "cuda/prefill/two_pass/scan/sm80/strip.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

// Sums a product over the warps that share a strip; each of them gets the same bits.
__device__ __forceinline__ TokenSums sum_key_groups(const ScanShape& shape, const TokenSums& own) {
  auto* partial = reinterpret_cast<float4*>(ptx::dynamic_shared() + shape.stage.partial_sums);
  const auto place = [partial](int warp, int tile) -> float4& {
    return partial[(warp * kTokenTiles + tile) * 32 + lane_index()];
  };
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    const auto& four = own.half_block(tile);
    place(warp_index(), tile) = {four[0], four[1], four[2], four[3]};
  }
  __syncthreads();  // every warp's part is stored
  TokenSums sum = {};
#pragma unroll 1
  for (int warp = warp_index() % shape.strips; warp < shape.state_warps(); warp += shape.strips) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const float4 term = place(warp, tile);
      sum.half_block(tile)[0] += term.x;
      sum.half_block(tile)[1] += term.y;
      sum.half_block(tile)[2] += term.z;
      sum.half_block(tile)[3] += term.w;
    }
  }
  return sum;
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
    __syncthreads();  // the operand is loaded
    if constexpr (kIsFloat<Element>) {
      if (produces && operand <= workspace.last_operand()) {
        producer.template split<DELTARULE_MAX_HEAD_DIM>(stage, operand);
      }
      __syncthreads();  // and split into planes
    }
  };
  Strip<Element, kGroupKeys> strip;
  strip.take({problem, shape}, first_key, first_column);
  __syncthreads();  // the stage may overwrite the resting state

  int chunk = 0;
#pragma unroll 1
  for (; chunk < run.chunks(); ++chunk) {
    TokenSums part[1];  // of a product, over this warp's keys
    bring(kQueries, [&] {
      producer.load_queries(stage, chunk);
      producer.load_record_and_values(stage, chunk);
    });
    strip.project({tile}, first_key, part);
    TokenSums outputs = sum_key_groups(shape, part[0]);  // Q S

    TokenSums residuals;
    bring(kErasingKeys, [&] { producer.load_erasing_keys(stage, chunk); });
    strip.project({tile}, first_key, part);
    load_written_values<Element>(problem, stage, first_column, residuals);
    const TokenSums stored = sum_key_groups(shape, part[0]);  // K S
    subtract_stored(stage.record(), stored, residuals);       // R = w V - erase K S
    const TokenSums updates = solve_updates<Element>(stage.record(), residuals);  // U = T R
    if (__syncthreads_or(stage.record().grows != 0 ||
                         (problem.state_limit > 0 && may_reach(problem.state_limit, strip.held,
                                                               stage.record(), updates))) != 0) {
      break;
    }
    if (first_key == 0) {
      write_outputs<Element>(problem, stage, first_column, updates, outputs);  // O = read Q S + P U
    }
    bring(kWritingKeys, [&] { producer.load_writing_keys(stage, chunk); });
    const TokenSums carried = scale_columns(updates, stage.record().carry);
    strip.update(stage.decays(), tile, first_key, carried);  // S = decay S + K^T (carry U)
    if (produces) {
      producer.store_outputs(stage, chunk);
    }
    __syncthreads();  // the stage is free
  }
  strip.put_back({problem, shape}, first_key, first_column);
  return chunk;
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
