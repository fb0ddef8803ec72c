// One chunk of the state loop with per-channel gates, a block of 16 tokens at a time:
//
//     R = beta (V - (K exp(G)) S)    U = T R
//     O = (Q exp(G)) S + P U         S = exp(G_end) S + (K exp(G_end - G))^T U
//
// The registers hold the transposes of S, R, U and O. The keys' norms are in the scales.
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
  constexpr int kSlabSteps = kSlabColumns / kBlock;
  LeftFragment<Bf16> rounded[kKeySteps];
  round_into(rounded, state);
  pin(rounded);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kKeySteps; ++step) {
    const uint32_t columns = step / kSlabSteps * sizeof(Slab) + step % kSlabSteps * 2 * kBlock;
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

// This lane's entries of T's or P's corners.
struct CornerOperands {
  float2 entries[kCorners];

  __device__ __forceinline__ CornerOperands(const Corners& corners, const Lane& lane) {
#pragma unroll
    for (int corner = 0; corner < kCorners; ++corner) {
      entries[corner] = corners[corner][lane.index];
    }
  }

  // sum += gain left corner^T, in TF32
  __device__ __forceinline__ void add(float (&sum)[4], const float (&left)[4], int corner,
                                      float gain = 1.0F) const {
    multiply_add(
        sum, LeftOperand<false>({gain * left[0], gain * left[1], gain * left[2], gain * left[3]}),
        RightOperand<false>(entries[corner].x, entries[corner].y));
  }
};

// U = T R, by substitution: the upper tokens are taken out of the lower ones' residual first.
__device__ __forceinline__ Block solve(Block residual, const CornerOperands& inverse) {
  Block update;
  inverse.add(residual.half_block(1), residual.half_block(0), kBetween);
  inverse.add(update.half_block(0), residual.half_block(0), kUpper);
  inverse.add(update.half_block(1), residual.half_block(1), kLower, kTruncationGain);
  return update;
}

__device__ __forceinline__ LeftFragment<Bf16> lost_by_rounding(Block block) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    take_plane(block[2 * pair], block[2 * pair + 1]);
  }
  return round_to<Bf16>(block);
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
class KeyDecays {
 public:
  __device__ __forceinline__ KeyDecays(const BlockTiles& tiles, const Lane& lane) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      parts_[slab] = tiles.slabs[slab].decay.parts[lane.index];
    }
  }

  // Spreads SlabFactors over the quads. The products start only once `zero` is known.
  __device__ __forceinline__ void apply(State& state, uint32_t zero, const Lane& lane) const {
    const uint32_t one = __float_as_uint(1.0F);
    const uint32_t odd = zero | ((lane.index & 1) != 0 ? one : 0);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      const float2& parts = parts_[step / 2];
      float factors[4] = {};
      ptx::mma_16x8x4_tf32(factors, {odd ^ one, odd},
                           __float_as_uint(step % 2 == 0 ? parts.x : parts.y));
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        state[8 * step + e] *= factors[e / 4 * 2 + e % 2];
      }
    }
    pin(state);
  }

 private:
  float2 parts_[kSlabs];
};

// Shared memory is busy and slow to answer, so everything is loaded a product before it is needed.
template <bool kOutputs, typename Shape>
__device__ __forceinline__ void run_blocks(State& state, const Chunk& chunk,
                                           const Stage<Shape>& stage, const Lane& lane) {
  const TokenScales& scales = stage.notes.scales;
  const int count = uniform(chunk.count);
  // An mma.sync that ptxas moves among the wgmmas waits for them, and holds up the chain. Only a
  // dependence keeps them apart, so this makes one that ptxas cannot see through.
  const auto zero_after = [&](float result) {
    return __float_as_uint(result) & (static_cast<uint32_t>(count) / (2 * kChunk));
  };
  await_products(state);  // none runs, but ptxas must see that
  int block = 0;
#pragma unroll 1
  do {
    const BlockTiles& tiles = stage.tiles.blocks[block];
    const auto operands =
        ptx::Operand::at(ptx::shared_address(tiles.slabs), sizeof(Slab), SlabRows::kRowBytes);
    const uint32_t place = stage.tiles.values[0].block_address(block, lane.warp, lane);
    LeftFragment<Bf16> values = {};
    if (!is_transition<Shape>()) {
      values = transposed(load_right<Bf16>(place));
    }
    const Block beta = in_every_row(stage.notes.decay.value_scale, block, lane);
    const Block key_scale = in_every_row(scales.key_scale, block, lane);
    const KeyDecays decays(tiles, lane);
    const CornerOperands inverse(tiles.solution.solved.update, lane);
    Reads<kOutputs> reads;
    issue_reads<kOutputs>(reads, state, operands);
    const CornerOperands readout(tiles.solution.solved.readout, lane);
    const Block query_scale = in_every_row(scales.query_scale, block, lane);
    await_products(reads);

    const Block& stored = reads.block(kOutputs ? 1 : 0);
    Block residual;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      const float2 pair = unpack<Bf16>(values[e / 2]);
      residual[e] = fmaf(-key_scale[e], stored[e], beta[e] * (e % 2 == 0 ? pair.x : pair.y));
    }
    const Block update = solve(residual, inverse);
    LeftFragment<Bf16> written[] = {round_to<Bf16>(update)};
    decays.apply(state, zero_after(reads[0]), lane);
    Block output = reads.block(0);
    if constexpr (kOutputs) {  // O += P U
      constexpr float kGains = kTruncationGain * kTruncationGain;
      readout.add(output.half_block(1), update.half_block(0), kBetween, kGains);
      readout.add(output.half_block(0), update.half_block(0), kUpper, kGains);
      readout.add(output.half_block(1), update.half_block(1), kLower, kGains);
      written[0][0] |= zero_after(output[0]);
      written[0][1] |= zero_after(output[4]);
    }
    const auto write = [&](LeftFragment<Bf16>(&plane)[1]) {  // S += K^T U
      pin(plane);
      ptx::wgmma_fence();
      ptx::wgmma_64x128<Bf16>(state.entries, plane[0].quarters[0],
                              operands.advanced(offsetof(Slab, keys)));
      ptx::wgmma_commit();
    };
    write(written);
    if constexpr (kOutputs) {  // O takes V's place
      store_fragment(place, transposed(round_to<Bf16>(output * query_scale)));
    }
    // A state is saved only after a chunk, and its last tokens weigh the most. The rounding of
    // their keys alone can take a later token's output close to the bound, so that of their U is
    // made good.
    if ((block + 1) * kBlock >= count) {
      LeftFragment<Bf16> lost[] = {lost_by_rounding(update)};
      write(lost);
    }
    await_products(state);
  } while (++block * kBlock < count);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
