// Reads a block's per-channel gates, half a panel at a time. The tensor cores sum them, as a
// product with a triangle of ones, which also moves each sum to the lane that holds its q and k.
#pragma once

#include "cuda/ops/gate_range.cuh"
#include "cuda/prefill/fused_sm90/pipeline.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kHalfColumns = kPanelColumns / 2;
inline constexpr int kQuadChannels = 4;

// Two lanes that differ in kBit each have a part of two sums. The lower ends with the first sum,
// and the higher with the second.
template <int kBit>
__device__ __forceinline__ float sum_own(float first, float second, int lane) {
  const bool higher = (lane & kBit) != 0;
  return (higher ? second : first) + __shfl_xor_sync(kFullWarp, higher ? first : second, kBit);
}

// A warp's block of a chunk.
struct BlockPlace {
  Lane lane;
  int last;  // the chunk's last token

  // Tokens past it repeat it. The plan ensures that the stride has 32 bits.
  [[nodiscard]] __device__ __forceinline__ uint4 load(const std::byte* first, int32_t stride,
                                                      int token) const {
    const int row = min(lane.warp * kBlock + token, last);
    return __ldg(reinterpret_cast<const uint4*>(first + int64_t{row} * stride));
  }
};

// A quad has four neighbouring channels, and each of its lanes every fourth token.
class RawGates {
 public:
  static constexpr int kTokens = kBlock / 4;

  alignas(16) float entries[kTokens][kQuadChannels];

  // Only issues the loads. Two quads load the same bf16 gates, which spares a branch: its two sides
  // would end in moves, and those would wait for the loads.
  __device__ __forceinline__ void load(const TokenView& view, const ChunkRows& rows, int half,
                                       const BlockPlace& place) {
    const int shift = view.dtype == DELTARULE_F32 ? 2 : 1;
    const unsigned column = half * kHalfColumns + kQuadChannels * place.lane.row();
#pragma unroll
    for (int index = 0; index < kTokens; ++index) {
      reinterpret_cast<uint4&>(entries[index]) =
          place.load(rows.gates + (column << shift & ~15U),
                     static_cast<int32_t>(view.token_stride) << shift, token(index, place.lane));
    }
  }

  // Turns what was loaded into log decays.
  __device__ __forceinline__ void activate(const Problem& problem, const Upcoming& upcoming,
                                           int half, const BlockPlace& place) {
    const Lane& lane = place.lane;
    if (problem.g.dtype != DELTARULE_F32) {
#pragma unroll
      for (float(&gates)[kQuadChannels] : entries) {
        const float2 low = unpack<Bf16>(__float_as_uint(lane.row() % 2 == 0 ? gates[0] : gates[2]));
        const float2 high =
            unpack<Bf16>(__float_as_uint(lane.row() % 2 == 0 ? gates[1] : gates[3]));
        reinterpret_cast<float4&>(gates) = {low.x, low.y, high.x, high.y};
      }
      __syncwarp();  // keeps this a branch
    }
    if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY) {
      alignas(16) float biases[kQuadChannels];
      reinterpret_cast<float4&>(biases) =
          reinterpret_cast<const float4*>(upcoming.biases + half * kHalfColumns)[lane.row()];
      const FoldedGate gate = upcoming.gate;
      gate.with_activation(problem, [&](const auto& activation) {
        change([&](float raw, int, int channel) { return activation(raw, biases[channel]); });
      });
    }
    if (const int last = place.last - lane.warp * kBlock; __builtin_expect(last < kBlock - 1, 0)) {
      change([&](float g, int index, int) { return token(index, lane) <= last ? g : 0.0F; });
      __syncwarp();  // as above
    }
  }

  // Over this lane's tokens.
  [[nodiscard]] __device__ __forceinline__ float sum(int channel) const {
    return (entries[0][channel] + entries[1][channel]) +
           (entries[2][channel] + entries[3][channel]);
  }

 private:
  __device__ __forceinline__ static int token(int index, const Lane& lane) {
    return 4 * index + (lane.index & 3);
  }

  template <typename Change>
  __device__ __forceinline__ void change(const Change& changed) {
#pragma unroll
    for (int e = 0; e < kTokens * kQuadChannels; ++e) {
      float& entry = entries[e / kQuadChannels][e % kQuadChannels];
      entry = changed(entry, e / kQuadChannels, e % kQuadChannels);
    }
  }
};

// The whole block's decay. It multiplies the state again and again, so it is summed in fp32.
class BlockDecay {
 public:
  __device__ __forceinline__ BlockDecay(const RawGates& raw, int lane)
      : sums_{sum_own<2>(raw.sum(0), raw.sum(2), lane), sum_own<2>(raw.sum(1), raw.sum(3), lane)} {}

  // Of the channel with this lane's number.
  [[nodiscard]] __device__ __forceinline__ float own(int lane) const {
    return ptx::exp2(kLog2E * sum_own<1>(sums_[0], sums_[1], lane));
  }

 private:
  float sums_[2];
};

// Weights that sum the gates between a point of the block and each token.
struct Spans {
  LeftFragment<Half> from_start;
  LeftFragment<Half> from_middle;
  LeftFragment<Half> to_end;

  __device__ __forceinline__ explicit Spans(const Lane& lane) {
    const __half2 all = __float2half2_rn(1.0F);
    const __half2 first_half = __floats2half2_rn(1.0F, 0.0F);
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const bool passed = quarter / 2 * 4 + (lane.index & 3) <= lane.row();
      const uint32_t upper = passed ? pair_bits(first_half) : 0;
      from_start[quarter] = quarter % 2 == 0 ? upper : pair_bits(passed ? all : first_half);
      from_middle[quarter] = pair_bits(__hsub2(as_pair<Half>(from_start[quarter]), first_half));
      to_end[quarter] = pair_bits(__hsub2(all, as_pair<Half>(from_start[quarter])));
    }
  }
};

// The gates in base 2 and fp16, which moves a decay within the block by less than 2^-11 of its
// logarithm. A pair has one token from each half of the block.
class Gates {
 public:
  __device__ __forceinline__ explicit Gates(const RawGates& raw) {
#pragma unroll
    for (int e = 0; e < 2 * kQuadChannels; ++e) {
      pairs_[e / 2][e % 2] = __floats2half2_rn(kLog2E * raw.entries[e % 2][e / 2],
                                               kLog2E * raw.entries[e % 2 + 2][e / 2]);
    }
  }

  // In the whole warp: whether a gate is too large or NaN.
  [[nodiscard]] __device__ __forceinline__ bool any_grows() const {
    __half2 highest = pairs_[0][0];
#pragma unroll
    for (const auto& pairs : pairs_) {
      highest = __hmax2_nan(__hmax2_nan(pairs[0], pairs[1]), highest);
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
    for (const auto& pairs : pairs_) {
      lowest = __hmin2(__hmin2(pairs[0], pairs[1]), lowest);
    }
    if (!uniform(pair_bits(lowest) != pair_bits(raised))) {
      return;
    }
#pragma unroll
    for (auto& pairs : pairs_) {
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

  // Sums two channels of each quad, from `channel` on. A lane gets those of two neighbouring quads,
  // as sums[token / 8][quad].
  __device__ __forceinline__ void sum(float2 (&sums)[2][2], const LeftFragment<Half>& span,
                                      int channel) const {
    float results[2][4] = {};
#pragma unroll
    for (int next = 0; next < 2; ++next) {
      const auto& pairs = pairs_[channel + next];
      ptx::mma_16x8x16<Half>(results[next], span.quarters[0], pair_bits(pairs[0]),
                             pair_bits(pairs[1]));
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      sums[e / 2][e % 2] = {results[0][e], results[1][e]};
    }
  }

 private:
  __half2 pairs_[kQuadChannels][2];
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
