// Reads per-channel gates and sums them. A warp takes one block of 16 tokens, and a lane four
// channels of the block's panel over half of those tokens.
#pragma once

#include "cuda/ops/gate_range.cuh"
#include "cuda/ops/gates.cuh"
#include "cuda/prefill/fused_sm90/pipeline.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kLaneChannels = 4;
inline constexpr int kHalfBlock = kBlock / 2;

using Channels = float[kLaneChannels];

struct Gates {
  Channels tokens[kHalfBlock];

  template <typename Change>
  __device__ __forceinline__ void change(const Change& changed) {
#pragma unroll
    for (int token = 0; token < kHalfBlock; ++token) {
#pragma unroll
      for (int channel = 0; channel < kLaneChannels; ++channel) {
        tokens[token][channel] = changed(tokens[token][channel], token, channel);
      }
    }
  }
};

__device__ __forceinline__ int half_of(const Lane& lane) { return lane.index >> 4; }

// Within the panel, and within the head.
__device__ __forceinline__ int first_column(const Lane& lane) {
  return kLaneChannels * (lane.index & 15);
}
__device__ __forceinline__ int first_channel(const Lane& lane) {
  return ptx::cluster_rank() * kGroupColumns + first_column(lane);
}

template <typename Stored = Bf16>
__device__ __forceinline__ void unpack_four(Channels& values, uint2 bits) {
  const float2 low = unpack<Stored>(bits.x);
  const float2 high = unpack<Stored>(bits.y);
  values[0] = low.x;
  values[1] = low.y;
  values[2] = high.x;
  values[3] = high.y;
}

// Reads `count` tokens, from the chunk's token `first` on.
template <typename Stored>
__device__ __forceinline__ void load_gates_as(Gates& gates, int first, int count,
                                              const TokenView& view, const Chunk& chunk,
                                              const Lane& lane) {
  const Stored* row = static_cast<const Stored*>(view.data) + chunk.offset(view, chunk.decay_head) +
                      first * view.token_stride + first_channel(lane);
#pragma unroll
  for (int token = 0; token < kHalfBlock; ++token, row += view.token_stride) {
    Channels& values = gates.tokens[token];
    if constexpr (std::is_same_v<Stored, float>) {
      const float4 four = token < count ? __ldg(reinterpret_cast<const float4*>(row)) : float4{};
      values[0] = four.x;
      values[1] = four.y;
      values[2] = four.z;
      values[3] = four.w;
    } else {
      unpack_four(values, token < count ? __ldg(reinterpret_cast<const uint2*>(row)) : uint2{});
    }
  }
}

// Turns raw gates into log decays.
__device__ __forceinline__ void activate(Gates& gates, const Problem& problem, const Chunk& chunk,
                                         const Lane& lane) {
  const FoldedGate gate(problem, chunk.decay_head);
  Channels bias;
#pragma unroll
  for (int channel = 0; channel < kLaneChannels; ++channel) {
    bias[channel] = gate.folded_bias(problem, chunk.decay_head, first_channel(lane) + channel);
  }
  gate.with_activation(problem, [&](const auto& activation) {
    gates.change([&](float raw, int, int channel) { return activation(raw, bias[channel]); });
  });
}

// Makes a half block's log decays running sums in base 2, floored so that it falls by at most
// 2^-108. A token keeps at least 2^-25 of the state, which fp32 cannot tell from nothing. Only in a
// channel that would still fall too far, and so forgets on most tokens, does it keep 2^-13.5.
// Returns false if a gate is too large or NaN.
__device__ __forceinline__ bool accumulate(Gates& gates) {
  constexpr float kFloor = -25.0F / kLog2E;
  constexpr float kHalfBlockFloor = -108.0F / kLog2E;
  float lowest = 0.0F;
  bool decays = true;
  gates.change([&](float g, int, int) {
    lowest = fminf(lowest, g);
    decays = decays & (g <= kLargestChunkedGate);
    return g;
  });
  if (__builtin_expect(__any_sync(kFullWarp, lowest < kHalfBlockFloor / kHalfBlock), 0)) {
    Channels floors = {};
    gates.change([&](float g, int, int channel) {
      floors[channel] += fmaxf(g, kFloor);
      return g;
    });
    gates.change([&](float g, int, int channel) {
      return fmaxf(g, floors[channel] < kHalfBlockFloor ? kHalfBlockFloor / kHalfBlock : kFloor);
    });
  }
  Channels running = {};
  gates.change([&](float g, int, int channel) { return running[channel] += g * kLog2E; });
#pragma unroll
  for (int channel = 0; channel < kLaneChannels; ++channel) {  // depths must never fall
    gates.tokens[kHalfBlock - 1][channel] = fminf(running[channel], 0.0F);
  }
  return decays;
}

// From gates in memory to running sums within each half block. Returns false, in the whole warp, as
// `accumulate` does.
__device__ __forceinline__ bool sum_gates(Gates& sums, const Problem& problem, const Chunk& chunk,
                                          const Lane& lane) {
  const int first = lane.warp * kBlock + half_of(lane) * kHalfBlock;
  const int count = chunk.count - first;
  const bool whole = chunk.count == kChunk;
  if (problem.g.dtype != DELTARULE_F32) {
    load_gates_as<uint16_t>(sums, first, count, problem.g, chunk, lane.afresh());
  } else if (whole) {
    load_gates_as<float>(sums, first, kHalfBlock, problem.g, chunk, lane.afresh());
  } else {
    load_gates_as<float>(sums, first, count, problem.g, chunk, lane.afresh());
  }
  if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY && chunk.count > 0) {
    activate(sums, problem, chunk, lane.afresh());
    if (!whole) {
      sums.change([&](float g, int token, int) { return token < count ? g : 0.0F; });
      __syncwarp();  // keeps this a branch, out of the way of whole chunks
    }
  }
  return __all_sync(kFullWarp, accumulate(sums)) != 0;
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
