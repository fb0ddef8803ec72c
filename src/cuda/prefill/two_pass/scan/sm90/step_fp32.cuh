// One chunk of fp32 inputs in the wgmma scan. Every operand is two fp16 planes, so every large
// product is three.
#pragma once

#include "cuda/prefill/two_pass/scan/chunk_steps.cuh"
#include "cuda/prefill/two_pass/scan/sm90/strip.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm90 {

inline constexpr int kLimitVoteBarrier = 1;

// Calls product(left plane, right operand, is first) for each term, the small ones first.
template <int kPanels, typename Product>
__device__ __forceinline__ void for_each_term(const Halves<float>& left, ptx::Operand right,
                                              Product product) {
  product(left.planes[1], right, true);
  product(left.planes[0], right.advanced(kPanels * kPanelBytes), false);
  product(left.planes[0], right, false);
}

// stored = K S and outputs = Q S. Each step's operand is split while the step before it runs.
template <int kPanels>
__device__ __forceinline__ void project_split(const RingStage& stage, HeldState<kPanels>& state,
                                              TokenTiles& stored, TokenTiles& outputs) {
  constexpr int kSteps = kPanels * kPanelKeys / kDepth;
  const TilePacker<float> packer(state.tiles);
  const ptx::Operand keys = stage.panels(stage.layout().erasing_keys).operand();
  const ptx::Operand queries = stage.panels(stage.layout().queries).operand();
  Halves<float> operands[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    operands[step] = packer.pack(state.tiles[2 * step], state.tiles[2 * step + 1]);
    ptx::pin(operands[step].planes);
    ptx::wgmma_fence();
    const auto start = [&](TokenTiles& product, ptx::Operand rows) {
      for_each_term<kPanels>(operands[step], rows.advanced(key_step(step)),
                             [&](const uint32_t(&left)[4], ptx::Operand right, bool first) {
                               ptx::wgmma_64x32<Half>(entries_of(product), left, right,
                                                      step > 0 || !first);
                             });
    };
    start(stored, keys);
    start(outputs, queries);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(entries_of(stored));
  ptx::pin(entries_of(outputs));
#pragma unroll
  for (int index = 0; index < 4 * kTokenTiles; ++index) {
    entries_of(stored)[index] *= packer.scales[index % 4 / 2].up;
    entries_of(outputs)[index] *= packer.scales[index % 4 / 2].up;
  }
}

// Calls `meanwhile` while the last product runs. False, with nothing changed, if the state limit
// may act.
template <int kPanels, typename Meanwhile>
__device__ __forceinline__ bool run_fp32_chunk(const Problem& problem, const RingStage& stage,
                                               int first_column, HeldState<kPanels>& state,
                                               Meanwhile meanwhile) {
  const ChunkRecord& record = stage.record();
  TokenTiles residuals;
  TokenTiles stored;
  TokenTiles outputs;
  TokenTiles updates = {};
  load_strip<float>(stage.values(), first_column, residuals);
  project_split(stage, state, stored, outputs);
  subtract_stored(record, stored, residuals);
  multiply_triangle<true>(record.solve, residuals, updates);
  if (problem.state_limit > 0 &&
      ptx::sync_threads_any(kLimitVoteBarrier, 32 * kGroupStrips,
                            may_reach(problem.state_limit, state.tiles, record, updates))) {
    return false;
  }

  TokenTiles carried;
  scale_tokens(updates, record.carry, carried);
  const TilePacker<float> packer(carried);
  Halves<float> operands[] = {packer.pack(carried[0], carried[1]),
                              packer.pack(carried[2], carried[3])};
  ptx::pin(operands[0].planes);
  ptx::pin(operands[1].planes);
  // A sum apart spares the long-lived state the tensor cores' truncation.
  HeldState<kPanels> added;
  const ptx::Operand keys = stage.panels(stage.layout().writing_keys).operand();
  ptx::wgmma_fence();
#pragma unroll
  for (int index = 0; index < kPanels * kChunk / kDepth; ++index) {
    const int step = index / kPanels;
    const int panel = index % kPanels;
    for_each_term<kPanels>(operands[step], keys.advanced(token_step(step, panel)),
                           [&](const uint32_t(&left)[4], ptx::Operand right, bool first) {
                             ptx::wgmma_64x64_rows<Half>(added.panel(panel), left, right,
                                                         step > 0 || !first);
                           });
  }
  ptx::wgmma_commit();

  const float decay = stage.decays()[0];
  write_outputs<float>(stage, first_column, updates, outputs);
  meanwhile();
  ptx::wgmma_wait<0>();
  ptx::pin(entries_of(added.tiles));
#pragma unroll
  for (int index = 0; index < 4 * state.kTiles; ++index) {
    float& entry = entries_of(state.tiles)[index];
    entry = fmaf(packer.scales[index % 4 / 2].up, entries_of(added.tiles)[index], decay * entry);
  }
  return true;
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm90
