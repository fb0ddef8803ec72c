// One chunk of 16-bit inputs in the wgmma scan. The two large products are wgmma, and the small
// steps between them are the portable scan's, placed where they hide behind those.
#pragma once

#include "cuda/prefill/two_pass/scan/chunk_steps.cuh"
#include "cuda/prefill/two_pass/scan/sm90/strip.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm90 {

// Whether a warp's fp16 operands are finite and not all close to zero. Their squares show both.
template <int kSteps>
__device__ __forceinline__ bool is_in_range(const LeftFragment<Half> (&operands)[kSteps]) {
  constexpr uint32_t kLeastSum = 0x10;  // 2^-20
  constexpr uint32_t kInfinity = 0x7c00;
  __half2 sums[4] = {};
#pragma unroll
  for (int index = 0; index < 4 * kSteps; ++index) {
    const __half2 pair = as_pair<Half>(operands[index / 4][index % 4]);
    sums[index % 4] = __hfma2(pair, pair, sums[index % 4]);
  }
  const uint32_t bits = pair_bits(__hadd2(__hadd2(sums[0], sums[1]), __hadd2(sums[2], sums[3])));
  const uint32_t sum = max(bits & 0xffffU, bits >> 16U);
  return (__any_sync(kFullWarp, sum >= kLeastSum) & __all_sync(kFullWarp, sum < kInfinity)) != 0;
}

// Makes left operands of accumulators. fp16 ones that would leave its range are scaled by a power
// of two, which depends on these entries alone, so that a resumed sequence gets the same bits.
template <typename Element, int kSteps>
__device__ __forceinline__ RangeScale pack_operands(LeftFragment<Element> (&operands)[kSteps],
                                                    const Accumulator<kSteps * kBlock>& entries) {
  constexpr float kLeastPeak = 0x1p-26F;  // the state must bear the updates' scale
  const auto pack = [&](float factor) {
#pragma unroll
    for (int pair = 0; pair < 4 * kSteps; ++pair) {
      operands[pair / 4][pair % 4] =
          gpu::pack<Element>(factor * entries[2 * pair], factor * entries[2 * pair + 1]);
    }
  };
  RangeScale scale;
  pack(1.0F);
  if constexpr (kNeedsScaling<Element>) {
    if (!is_in_range(operands)) [[unlikely]] {
      float peak = kLeastPeak;
#pragma unroll
      for (int index = 0; index < 8 * kSteps; ++index) {
        peak = fmaxf(peak, fabsf(entries[index]));
      }
      scale =
          RangeScale::fitting(__uint_as_float(__reduce_max_sync(kFullWarp, __float_as_uint(peak))));
      pack(scale.down);
    }
  }
  pin(operands);
  return scale;
}

__device__ __forceinline__ void restore_range(TokenSums& product, RangeScale scale) {
  if (scale.up != 1.0F) [[unlikely]] {
    product *= scale.up;
  }
}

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
  const RangeScale state_scale = pack_operands(rounded_state, state);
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

  restore_range(stored, state_scale);
  subtract_stored(record, stored, residuals);                           // R = w V - erase K S
  const TokenSums updates = solve_updates<Element>(record, residuals);  // U = T R
  if constexpr (kHasSpareRegisters) {
    await_products();
  }
  pin(outputs);

  LeftFragment<Element> carried[TokenSums::kBlocks];
  const RangeScale update_scale = pack_operands(carried, scale_columns(updates, record.carry));
  if (update_scale.up != 1.0F) [[unlikely]] {
    state *= update_scale.down;
  }
  pin(state);
  ptx::wgmma_fence();
  issue_gemm_nn(state, carried, stage.panels(layout.writing_keys));  // S += K^T (carry U)
  ptx::wgmma_commit();

  restore_range(outputs, state_scale);
  write_outputs<Element>(stage, first_column, updates, outputs);  // O = read Q S + P U
  meanwhile();
  await_products(state);
  if (update_scale.up != 1.0F) [[unlikely]] {
    state *= update_scale.up;
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm90
