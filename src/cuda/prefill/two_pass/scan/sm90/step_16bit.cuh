// One chunk of 16-bit inputs in the wgmma scan. The two large products are wgmma, and the small
// steps between them are the portable scan's, placed where they hide behind those.
#pragma once

#include "cuda/prefill/two_pass/scan/chunk_steps.cuh"
#include "cuda/prefill/two_pass/scan/sm90/strip.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm90 {

// Calls `meanwhile` while the last product runs.
template <typename Element, int kPanels, typename Meanwhile>
__device__ __forceinline__ void run_16bit_chunk(const Problem& problem, const RingStage& stage,
                                                int first_column, HeldState<kPanels>& state,
                                                Meanwhile meanwhile) {
  const StageLayout& layout = stage.layout();
  const ChunkRecord& record = stage.record();
  constexpr bool kHasSpareRegisters = kPanels < 2;

  LeftFragment<Element> rounded_state[HeldState<kPanels>::kBlocks];
  TokenSums stored;
  TokenSums outputs;
  const RangeScale state_scale = round_into_range(rounded_state, [&](int e) { return state[e]; });
  pin(rounded_state);
  // Nothing is pending, but ptxas would otherwise wait for both products before the decay.
  await_products();
  ptx::wgmma_fence();
  issue_gemm_nt(stored, rounded_state, stage.panels(layout.erasing_keys));  // K S
  ptx::wgmma_commit();
  issue_gemm_nt(outputs, rounded_state, stage.panels(layout.queries));  // Q S
  ptx::wgmma_commit();

  TokenSums residuals;
  if constexpr (kHasSpareRegisters) {
    load_written_values<Element>(problem, stage, first_column, residuals);
  }
  // Always true. Without a branch, ptxas sinks these multiplies to where they overlap nothing.
  if (layout.bytes > 0) {
    state = scale_columns(state, stage.decays());  // S = decay S
  }
  await_products<kHasSpareRegisters ? 1 : 0>(stored);
  if constexpr (!kHasSpareRegisters) {
    load_written_values<Element>(problem, stage, first_column, residuals);
  }

  rescale(stored, state_scale.up);
  subtract_stored(record, stored, residuals);                           // R = w V - erase K S
  const TokenSums updates = solve_updates<Element>(record, residuals);  // U = T R
  if constexpr (kHasSpareRegisters) {
    await_products();
  }
  pin(outputs);

  LeftFragment<Element> carried[TokenSums::kBlocks];
  const TokenSums weighed = scale_columns(updates, record.carry);
  const RangeScale update_scale = round_into_range(
      carried, [&](int e) { return weighed[e]; }, state_scale.least_addend());
  pin(carried);
  rescale(state, update_scale.down);
  pin(state);
  ptx::wgmma_fence();
  issue_gemm_nn(state, carried, stage.panels(layout.writing_keys));  // S += K^T (carry U)
  ptx::wgmma_commit();

  rescale(outputs, state_scale.up);
  write_outputs<Element>(problem, stage, first_column, updates, outputs);  // O = read Q S + P U
  meanwhile();
  await_products(state);
  rescale(state, update_scale.up);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm90
