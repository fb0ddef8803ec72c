// One chunk of fp32 inputs in the wgmma scan. Every operand is two fp16 planes, so every large
// product is three.
#pragma once

#include "cuda/prefill/two_pass/scan/chunk_steps.cuh"
#include "cuda/prefill/two_pass/scan/sm90/strip.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm90 {

inline constexpr int kLimitVoteBarrier = 1;

// Calls product(left plane, right operand, is first) for each term, the small ones first.
template <int kPanels, typename Product>
__device__ __forceinline__ void for_each_term(const LeftPlanes<float>& left, ptx::Operand right,
                                              Product product) {
  product(left.quarters[1], right, true);
  product(left.quarters[0], right.advanced(kPanels * kPanelBytes), false);
  product(left.quarters[0], right, false);
}

// stored = K S and outputs = Q S. Each step's operand is split while the step before it runs.
template <int kPanels>
__device__ __forceinline__ void project_split(const RingStage& stage, HeldState<kPanels>& state,
                                              TokenSums& stored, TokenSums& outputs) {
  constexpr int kSteps = kPanels * kPanelKeys / kBlock;
  const ColumnPacker<float> packer(state);
  const ptx::Operand keys = stage.panels(stage.layout().erasing_keys).columns(0);
  const ptx::Operand queries = stage.panels(stage.layout().queries).columns(0);
  LeftPlanes<float> operands[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    operands[step] = packer.pack(state.block(step));
    ptx::pin(operands[step].quarters);
    ptx::wgmma_fence();
    const auto issue = [&](TokenSums& product, ptx::Operand rows) {
      for_each_term<kPanels>(operands[step], rows.advanced(ChunkPanels::column_offset(step)),
                             [&](const uint32_t(&left)[4], ptx::Operand right, bool first) {
                               ptx::wgmma_64x32<Half>(product.entries, left, right,
                                                      step > 0 || !first);
                             });
    };
    issue(stored, keys);
    issue(outputs, queries);
  }
  ptx::wgmma_commit();
  await_products(stored, outputs);
#pragma unroll
  for (int index = 0; index < TokenSums::kEntries; ++index) {
    stored[index] *= packer.up(index);
    outputs[index] *= packer.up(index);
  }
}

// Calls `meanwhile` while the last product runs. False, with nothing changed, if the state limit
// may act.
template <int kPanels, typename Meanwhile>
__device__ __forceinline__ bool run_fp32_chunk(const Problem& problem, const RingStage& stage,
                                               int first_column, HeldState<kPanels>& state,
                                               Meanwhile meanwhile) {
  const ChunkRecord& record = stage.record();
  TokenSums residuals;
  TokenSums stored;
  TokenSums outputs;
  load_strip<float>(stage.values(), problem.v, first_column, residuals);
  project_split(stage, state, stored, outputs);                       // K S and Q S
  subtract_stored(record, stored, residuals);                         // R = V - erase K S
  const TokenSums updates = solve_updates<float>(record, residuals);  // U = T R
  if (problem.state_limit > 0 &&
      ptx::sync_threads_any(kLimitVoteBarrier, 32 * kGroupStrips,
                            may_reach(problem.state_limit, state, record, updates))) {
    return false;
  }

  const TokenSums carried = scale_columns(updates, record.carry);
  const ColumnPacker<float> packer(carried);
  LeftPlanes<float> operands[] = {packer.pack(carried.block(0)), packer.pack(carried.block(1))};
  ptx::pin(operands[0].quarters);
  ptx::pin(operands[1].quarters);
  // K^T (carry U). A sum apart spares the long-lived state the tensor cores' truncation.
  HeldState<kPanels> added;
  const ptx::Operand keys = stage.panels(stage.layout().writing_keys).columns(0);
  ptx::wgmma_fence();
#pragma unroll
  for (int index = 0; index < kPanels * kChunk / kBlock; ++index) {
    const int step = index / kPanels;
    const int panel = index % kPanels;
    for_each_term<kPanels>(operands[step], keys.advanced(ChunkPanels::row_offset(step, panel)),
                           [&](const uint32_t(&left)[4], ptx::Operand right, bool first) {
                             ptx::wgmma_64x64_rows<Half>(
                                 added.template part<kPanelKeys>(panel).entries, left, right,
                                 step > 0 || !first);
                           });
  }
  ptx::wgmma_commit();

  const float decay = stage.decays()[0];
  write_outputs<float>(problem, stage, first_column, updates, outputs);  // O = read Q S + P U
  meanwhile();
  await_products(added);
  // S = decay S + K^T (carry U)
#pragma unroll
  for (int index = 0; index < state.kEntries; ++index) {
    state[index] = fmaf(packer.up(index), added[index], decay * state[index]);
  }
  return true;
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm90
