// The gated norm, on a chunk's way from its stage to the caller's tensor. A row lies half in each
// block of the cluster.
#pragma once

#include "cuda/ops/gated_norm.cuh"
#include "cuda/prefill/fused_sm90/layer/convolve_values.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kLaneColumns = 8;

struct OutputPlace {
  int32_t count = 0;  // of rows with outputs
  int32_t batch = 0;
  int32_t row = 0;
  int32_t head = 0;

  __device__ __forceinline__ static OutputPlace of(const Chunk& chunk) {
    return {chunk.has(Chunk::kSilent) ? 0 : chunk.count, chunk.batch, chunk.row, chunk.head};
  }
};

// The roundings of these short sums average out over a row.
__device__ __forceinline__ float sum_of_squares(const uint4& outputs) {
  __nv_bfloat162 squares = __hmul2(as_pair<Bf16>(outputs.x), as_pair<Bf16>(outputs.x));
  for (const uint32_t bits : {outputs.y, outputs.z, outputs.w}) {
    squares = __hfma2(as_pair<Bf16>(bits), as_pair<Bf16>(bits), squares);
  }
  const float2 pair = unpack<Bf16>(pair_bits(squares));
  return pair.x + pair.y;
}

// Of two columns. With h = z / 2, sigmoid(z) = (1 + tanh(h)) / 2. The halving is exact in bf16.
template <bool kSilu>
__device__ __forceinline__ float2 weighted_gates(uint32_t gates, float2 weights) {
  constexpr uint32_t kHalves = 0x3F003F00U;
  const float2 halves =
      unpack<Bf16>(pair_bits(__hmul2(as_pair<Bf16>(gates), as_pair<Bf16>(kHalves))));
  const auto activate = [](float half) {
    const float factor = kSilu ? half : 0.5F;
    return fmaf(factor, ptx::tanh(half), factor);
  };
  return {activate(halves.x) * weights.x, activate(halves.y) * weights.y};
}

__device__ __forceinline__ uint32_t normalised(uint32_t outputs, float scale, float2 gates) {
  const float2 pair = unpack<Bf16>(outputs);
  return pack<Bf16>(pair.x * scale * gates.x, pair.y * scale * gates.y);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
