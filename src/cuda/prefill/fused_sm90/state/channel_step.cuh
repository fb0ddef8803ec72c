// One chunk of the state loop with per-channel gates, a block of 16 tokens at a time:
//
//     R = beta (V - (K exp(G)) S)    U = T R
//     O = (Q exp(G)) S + P U         S = exp(G_end) S + (K exp(G_end - G))^T U
//
// The registers hold the transposes of S, R, U and O. The keys' norms scale R and U.
#pragma once

#include "cuda/prefill/fused_sm90/state/io.cuh"
#include "cuda/tile/tf32.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// Q S and then K S; without outputs, only the second.
template <bool kOutputs>
using Reads = Accumulator<(kOutputs ? 2 : 1) * kBlock>;

template <bool kOutputs>
__device__ __forceinline__ void issue_reads(Reads<kOutputs>& reads, State& state,
                                            ptx::Operand slabs) {
  LeftFragment<Bf16> rounded[kKeySteps];
  round_into(rounded, state);
  pin(rounded);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kKeySteps; ++step) {
    const uint32_t columns = step / kPanelSteps * sizeof(Slab) + step % kPanelSteps * 2 * kBlock;
    const auto& left = rounded[step].quarters[0];
    if constexpr (kOutputs) {
      ptx::wgmma_64x32<Bf16>(reads.entries, left, slabs.advanced(columns), step > 0);
    } else {
      ptx::wgmma_64x16<Bf16>(reads.entries, left, slabs.advanced(offsetof(Slab, erasers) + columns),
                             step > 0);
    }
  }
  ptx::wgmma_commit();
}

// sum += left times the transpose of T or P, in TF32.
__device__ __forceinline__ void add_triangle(Block& sum, const Block& left,
                                             const CornerEntries (&corners)[kCorners],
                                             float2 CornerEntries::*matrix) {
#pragma unroll
  for (const int corner : {kBetween, kUpper, kLower}) {
    const float2 entries = corners[corner].*matrix;
    multiply_add(sum.half_block(corner == kUpper ? 0 : 1),
                 LeftOperand<false>(left.half_block(corner == kLower ? 1 : 0)),
                 RightOperand<false>(entries.x, entries.y));
  }
}

__device__ __forceinline__ Block in_every_row(const TokenVector& vector, int block,
                                              const Lane& lane) {
  const float4 columns = vector.of_block(block, lane);
  Block entries;
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    entries[e] = of_element(columns, e);
  }
  return entries;
}

// exp(G_end) for this thread's keys.
struct KeyDecays {
  TokenFactors panels[2];

  __device__ __forceinline__ void load(const Slab (&slabs)[2], const Lane& lane) {
    panels[0].load(slabs[0].decay, lane);
    panels[1].load(slabs[1].decay, lane);
  }
  __device__ __forceinline__ void apply(State& state) const {
#pragma unroll
    for (int e = 0; e < State::kEntries; ++e) {
      state[e] *= panels[e / TokenSums::kEntries][e % TokenSums::kEntries];
    }
    pin(state);
  }
};

// Shared memory is busy and slow to answer, so everything is loaded a product before it is needed.
template <bool kOutputs, typename Shape>
__device__ __forceinline__ void run_blocks(State& state, const Chunk& chunk,
                                           const Stage<Shape>& stage, const Lane& lane) {
  const TokenScales& scales = stage.notes.scales;
  const int count = uniform(chunk.count);
  KeyDecays decays;
  decays.load(stage.tiles.slabs[0], lane);
  await_products(state);  // none runs, but ptxas must see that
#pragma unroll 1
  for (int block = 0;; ++block) {
    const auto operands =
        ptx::Operand::at(ptx::shared_address(stage.tiles.slabs[block]), sizeof(Slab));
    Reads<kOutputs> reads;
    issue_reads<kOutputs>(reads, state, operands);

    const uint32_t place = stage.tiles.values[0].block_address(block, lane.warp, lane);
    LeftFragment<Bf16> values = {};
    if (!is_transition<Shape>()) {
      values = transposed(load_right<Bf16>(place));
    }
    const Block key_scale = in_every_row(scales.key_scale, block, lane);
    const Block beta = in_every_row(scales.beta, block, lane);
    CornerEntries solution[kCorners];
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      solution[corner] = stage.tiles.solutions[block].corners[corner][lane.index];
    }
    const Block query_scale = in_every_row(scales.query_scale, block, lane);
    decays.apply(state);
    await_products(reads);

    const Block& stored = reads.block(kOutputs ? 1 : 0);
    Block residual;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float2 pair = unpack<Bf16>(values[e / 2]);
      residual[e] = beta[e] * ((e % 2 == 0 ? pair.x : pair.y) - key_scale[e] * stored[e]);
    }
    Block update;
    add_triangle(update, residual, solution, &CornerEntries::update);  // U = T R
    update = update * key_scale;
    LeftFragment<Bf16> written[] = {round_to<Bf16>(update)};
    Block output = reads.block(0) * query_scale;
    if constexpr (kOutputs) {  // first, or it would wait behind the write
      add_triangle(output, update, solution, &CornerEntries::readout);  // O += P U
      pin(output);
    }
    pin(written);
    ptx::wgmma_fence();
    ptx::wgmma_64x128<Bf16>(state.entries, written[0].quarters[0],
                            operands.advanced(offsetof(Slab, keys)));  // S += K^T U
    ptx::wgmma_commit();

    const bool goes_on = (block + 1) * kBlock < count;
    decays.load(stage.tiles.slabs[goes_on ? block + 1 : block], lane);
    if constexpr (kOutputs) {  // O takes V's place
      store_fragment(place, transposed(round_to<Bf16>(output)));
    }
    await_products(state);
    if (!goes_on) {
      return;
    }
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
