// One chunk of 16-bit inputs in the wgmma scan. The two large products are wgmma, and the small
// steps between them are the portable scan's, placed where they hide behind those.
#pragma once

#include "cuda/prefill/two_pass/scan/chunk_steps.cuh"
#include "cuda/prefill/two_pass/scan/sm90/strip.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm90 {

// Whether a warp's fp16 operands are finite and not all close to zero. Their squares show both.
template <int kSteps>
__device__ __forceinline__ bool is_in_range(const uint32_t (&operands)[kSteps][4]) {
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
__device__ __forceinline__ RangeScale pack_operands(uint32_t (&operands)[kSteps][4],
                                                    float (&tiles)[2 * kSteps][4]) {
  const float* entries = entries_of(tiles);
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
  ptx::pin(operands);
  return scale;
}

__device__ __forceinline__ void restore_range(TokenTiles& product, RangeScale scale) {
  if (scale.up != 1.0F) [[unlikely]] {
#pragma unroll
    for (float& entry : entries_of(product)) {
      entry *= scale.up;
    }
  }
}

// Starts product = rows S.
template <typename Element, int kSteps>
__device__ __forceinline__ void start_projection(TokenTiles& product,
                                                 const uint32_t (&state)[kSteps][4],
                                                 const Panels& rows) {
  const ptx::Operand first = rows.operand();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    ptx::wgmma_64x32<Element>(entries_of(product), state[step], first.advanced(key_step(step)),
                              step > 0);
  }
  ptx::wgmma_commit();
}

// Starts S += keys^T updates.
template <typename Element, int kPanels>
__device__ __forceinline__ void start_update(HeldState<kPanels>& state,
                                             const uint32_t (&updates)[kChunk / kDepth][4],
                                             const Panels& keys) {
  const ptx::Operand first = keys.operand();
#pragma unroll
  for (int step = 0; step < kChunk / kDepth; ++step) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::wgmma_64x64_rows<Element>(state.panel(panel), updates[step],
                                     first.advanced(token_step(step, panel)), true);
    }
  }
  ptx::wgmma_commit();
}

// Calls `meanwhile` while the last product runs.
template <typename Element, int kPanels, typename Meanwhile>
__device__ __forceinline__ void run_16bit_chunk(const Problem& problem, const RingStage& stage,
                                                int first_column, HeldState<kPanels>& state,
                                                Meanwhile meanwhile) {
  const StageLayout& layout = stage.layout();
  const ChunkRecord& record = stage.record();
  uint32_t packed_state[kPanels * kPanelKeys / kDepth][4];
  TokenTiles stored;
  TokenTiles outputs;
  const RangeScale state_scale = pack_operands<Element>(packed_state, state.tiles);
  // Nothing is pending, but ptxas would otherwise wait for both products before the decay.
  ptx::wgmma_wait<0>();
  ptx::wgmma_fence();
  start_projection<Element>(stored, packed_state, stage.panels(layout.erasing_keys));
  start_projection<Element>(outputs, packed_state, stage.panels(layout.queries));

  TokenTiles residuals;
  constexpr bool kHasSpareRegisters = kPanels < 2;
  if constexpr (kHasSpareRegisters) {
    load_written_values<Element>(problem, stage, first_column, residuals);
  }
  // Always true. Without a branch, ptxas sinks these multiplies to where they overlap nothing.
  if (layout.bytes > 0) {
    state.scale_keys(stage.decays());
  }
  ptx::wgmma_wait<kHasSpareRegisters ? 1 : 0>();
  ptx::pin(entries_of(stored));
  if constexpr (!kHasSpareRegisters) {
    load_written_values<Element>(problem, stage, first_column, residuals);
  }

  restore_range(stored, state_scale);
  subtract_stored(record, stored, residuals);

  TokenTiles updates = {};
  multiply_triangle<false>(record.solve, residuals, updates);

  if constexpr (kHasSpareRegisters) {
    ptx::wgmma_wait<0>();
  }
  ptx::pin(entries_of(outputs));

  TokenTiles carried;
  uint32_t packed_updates[kChunk / kDepth][4];
  scale_tokens(updates, record.carry, carried);
  const RangeScale update_scale = pack_operands<Element>(packed_updates, carried);
  if (update_scale.up != 1.0F) [[unlikely]] {
    state.scale(update_scale.down);
  }
  ptx::pin(entries_of(state.tiles));
  ptx::wgmma_fence();
  start_update<Element>(state, packed_updates, stage.panels(layout.writing_keys));

  restore_range(outputs, state_scale);
  write_outputs<Element>(stage, first_column, updates, outputs);
  meanwhile();
  ptx::wgmma_wait<0>();
  ptx::pin(entries_of(state.tiles));
  if (update_scale.up != 1.0F) [[unlikely]] {
    state.scale(update_scale.up);
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm90
