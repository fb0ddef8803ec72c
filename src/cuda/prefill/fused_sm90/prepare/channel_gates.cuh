// Reads a block's per-channel gates over one panel. The tensor cores sum them, as a product with a
// triangle of ones, which also moves each sum to the lane that holds its q and k.
#pragma once

#include "cuda/ops/gate_range.cuh"
#include "cuda/prefill/fused_sm90/pipeline.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kQuadChannels = 4;

// A warp's block of a chunk.
struct BlockPlace {
  Lane lane;
  int last;  // the chunk's last token

  // Tokens past it repeat it. The plan ensures that the stride has 32 bits.
  template <typename Unit>
  [[nodiscard]] __device__ __forceinline__ const Unit* row(const std::byte* first, int32_t stride,
                                                           int token) const {
    return reinterpret_cast<const Unit*>(ptx::multiply_add_wide(
        min(lane.warp * kBlock + token, last), stride, reinterpret_cast<int64_t>(first)));
  }
  [[nodiscard]] __device__ __forceinline__ bool has_tokens() const {
    return lane.warp * kBlock <= last;
  }
};

// A lane has four neighbouring channels of each slab, for every fourth token. Eight neighbouring
// lanes read one row: loads in the tensor cores' own layout would meet in the cache's banks.
class RawGates {
 public:
  static constexpr int kTokens = kBlock / 4;

  alignas(16) float entries[kOwnSlabs][kTokens][kQuadChannels];

  // Only issues the loads. Two lanes load the same bf16 gates, which spares a branch: its two sides
  // would end in moves, and those would wait for the loads.
  __device__ __forceinline__ void load(const TokenView& view, const ChunkRows& rows,
                                       const BlockPlace& place) {
    const int shift = view.dtype == DELTARULE_F32 ? 2 : 1;
#pragma unroll
    for (int e = 0; e < kTokens * kOwnSlabs; ++e) {
      const int slab = e % kOwnSlabs;
      const int index = e / kOwnSlabs;
      const unsigned column = slab * kSlabColumns + kQuadChannels * (place.lane.index & 7);
      reinterpret_cast<uint4&>(entries[slab][index]) = __ldcs(place.row<uint4>(
          rows.gates + (column << shift & ~15U), static_cast<int32_t>(view.token_stride) << shift,
          token(index, place.lane)));
    }
  }

  // Turns what was loaded into log decays.
  __device__ __forceinline__ void activate(const Problem& problem, const Upcoming& upcoming,
                                           const BlockPlace& place) {
    const Lane& lane = place.lane;
    if (problem.g.dtype != DELTARULE_F32) {
#pragma unroll
      for (int e = 0; e < kOwnSlabs * kTokens; ++e) {
        float(&gates)[kQuadChannels] = entries[e / kTokens][e % kTokens];
        const float2 low =
            unpack<Bf16>(__float_as_uint((lane.index & 1) == 0 ? gates[0] : gates[2]));
        const float2 high =
            unpack<Bf16>(__float_as_uint((lane.index & 1) == 0 ? gates[1] : gates[3]));
        reinterpret_cast<float4&>(gates) = {low.x, low.y, high.x, high.y};
      }
      __syncwarp();  // keeps this a branch
    }
    if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY) {
      alignas(16) float biases[kOwnSlabs][kQuadChannels];
#pragma unroll
      for (int slab = 0; slab < kOwnSlabs; ++slab) {
        reinterpret_cast<float4&>(biases[slab]) =
            reinterpret_cast<const float4*>(upcoming.biases + slab * kSlabColumns)[lane.index & 7];
      }
      const FoldedGate gate = upcoming.gate;
      gate.with_activation(problem, [&](const auto& activation) {
        change([&](float raw, int slab, int, int channel) {
          return activation(raw, biases[slab][channel]);
        });
      });
    }
    if (const int last = place.last - lane.warp * kBlock; __builtin_expect(last < kBlock - 1, 0)) {
      change([&](float g, int, int index, int) { return token(index, lane) <= last ? g : 0.0F; });
      __syncwarp();  // as above
    }
  }

  // The whole block's decay, in this lane's own channel of the slab. It multiplies the state
  // again and again, so it is summed in fp32.
  [[nodiscard]] __device__ __forceinline__ float block_decay(int slab, int lane) const {
    const auto sum = [&, &own = entries[slab]](int channel) {
      return (own[0][channel] + own[1][channel]) + (own[2][channel] + own[3][channel]);
    };
    return ptx::exp2(kLog2E * sum_own<8>(sum_own<16>(sum(0), sum(2), lane),
                                         sum_own<16>(sum(1), sum(3), lane), lane));
  }
  __device__ __forceinline__ static int own_channel(int lane) {
    return kQuadChannels * (lane & 7) + (lane >> 3);
  }

 private:
  __device__ __forceinline__ static int token(int index, const Lane& lane) {
    return 4 * index + (lane.index >> 3);
  }

  template <typename Change>
  __device__ __forceinline__ void change(const Change& changed) {
#pragma unroll
    for (int e = 0; e < kOwnSlabs * kTokens * kQuadChannels; ++e) {
      const int slab = e / kQuadChannels / kTokens;
      const int index = e / kQuadChannels % kTokens;
      float& entry = entries[slab][index][e % kQuadChannels];
      entry = changed(entry, slab, index, e % kQuadChannels);
    }
  }
};

// Weights for the tokens of one half of the block. The upper rows sum the gates from the block's
// start to each, and the lower rows those after it.
__device__ __forceinline__ LeftFragment<Half> spans_of(int half, const Lane& lane) {
  const uint32_t both = pack<Half>(1.0F, 1.0F);
  const uint32_t first = pack<Half>(1.0F, 0.0F);
  LeftFragment<Half> spans;
#pragma unroll
  for (int pair = 0; pair < 2; ++pair) {
    const bool passed = 4 * pair + (lane.index & 3) <= lane.row();
    spans[2 * pair] = half == 0 ? (passed ? first : 0) : (passed ? both : first);
    spans[2 * pair + 1] = spans[2 * pair] ^ both;
  }
  return spans;
}

// For two neighbouring channels of a token.
struct GateSums {
  float2 from_start;
  float2 to_end;
};

// The gates in base 2 and fp16, which moves a decay within the block by less than 2^-11 of its
// logarithm. A quad has four channels of each slab, and a pair one token from each half of the
// block.
class Gates {
 public:
  __device__ __forceinline__ Gates(const RawGates& raw, const Lane& lane) {
#pragma unroll
    for (int e = 0; e < 2 * kChannels; ++e) {
      const auto& entries = raw.entries[e / 2 / kQuadChannels];
      const int channel = e / 2 % kQuadChannels;
      const __half2 pair =
          __floats2half2_rn(kLog2E * entries[e % 2][channel], kLog2E * entries[e % 2 + 2][channel]);
      pairs_[e / 2][e % 2] = __shfl_sync(kFullWarp, pair, (lane.index & 3) * 8 + lane.row());
    }
  }

  // In the whole warp: whether a gate is too large or NaN.
  [[nodiscard]] __device__ __forceinline__ bool any_grows() const {
    __half2 highest = pairs_[0][0];
#pragma unroll
    for (int channel = 0; channel < kChannels; ++channel) {
      highest = __hmax2_nan(__hmax2_nan(pairs_[channel][0], pairs_[channel][1]), highest);
    }
    return uniform(!__hble2(highest, __float2half2_rn(kLog2E * kLargestChunkedGate)));
  }

  // Floors the gates so that half a block falls by at most 2^-108, which bf16 can span either way.
  // A token keeps at least 2^-25, which fp32 cannot tell from nothing. Only in a channel that would
  // still fall too far, and so forgets on most tokens, does it keep 2^-13.5.
  __device__ __forceinline__ void limit() {
    constexpr float kDeepest = -108.0F;
    const __half2 usual = __float2half2_rn(-25.0F);
    const __half2 raised = __float2half2_rn(kDeepest / 8);
    __half2 lowest = raised;
#pragma unroll
    for (int channel = 0; channel < kChannels; ++channel) {
      lowest = __hmin2(__hmin2(pairs_[channel][0], pairs_[channel][1]), lowest);
    }
    if (!uniform(pair_bits(lowest) != pair_bits(raised))) {
      return;
    }
#pragma unroll
    for (int channel = 0; channel < kChannels; ++channel) {
      auto& pairs = pairs_[channel];
      __half2 sums = __hadd2(__hmax2(pairs[0], usual), __hmax2(pairs[1], usual));
      sums = __hadd2(sums, __shfl_xor_sync(kFullWarp, sums, 1));
      sums = __hadd2(sums, __shfl_xor_sync(kFullWarp, sums, 2));
      const uint32_t too_far = __hlt2_mask(sums, __float2half2_rn(kDeepest));
      const __half2 floors =
          as_pair<Half>((pair_bits(raised) & too_far) | (pair_bits(usual) & ~too_far));
      pairs[0] = __hmax2(pairs[0], floors);
      pairs[1] = __hmax2(pairs[1], floors);
    }
  }

  // For this lane's eight channels of the first slab, and its quad's token among `spans`.
  __device__ __forceinline__ void sum(GateSums (&sums)[4], const LeftFragment<Half>& spans) const {
    float results[kQuadChannels][4] = {};
#pragma unroll
    for (int channel = 0; channel < kQuadChannels; ++channel) {
      ptx::mma_16x8x16<Half>(results[channel], spans.quarters[0], pair_bits(pairs_[channel][0]),
                             pair_bits(pairs_[channel][1]));
    }
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const auto& first = results[pair % 2 * 2];
      const auto& second = results[pair % 2 * 2 + 1];
      sums[pair] = {{first[pair / 2], second[pair / 2]},
                    {first[2 + pair / 2], second[2 + pair / 2]}};
    }
  }

  // The second slab becomes the first.
  __device__ __forceinline__ void advance() {
#pragma unroll
    for (int e = 0; e < 2 * kQuadChannels; ++e) {
      pairs_[e / 2][e % 2] = pairs_[kQuadChannels + e / 2][e % 2];
    }
  }

 private:
  static constexpr int kChannels = kOwnSlabs * kQuadChannels;

  __half2 pairs_[kChannels][2];
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
