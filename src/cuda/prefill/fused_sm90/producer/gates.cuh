// Scalar gates, from memory to a stage's scales. A warp takes a chunk, and each lane its tokens
// 2 * lane and 2 * lane + 1.
#pragma once

#include "cuda/ops/gate_range.cuh"
#include "cuda/ops/gates.cuh"
#include "cuda/prefill/fused_sm90/layer/convolve_values.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/tile/reduce.cuh"
#include "cuda/tile/row.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

struct GateRows {
  const char* tokens[2];

  __device__ __forceinline__ GateRows(const TokenView& view, int head, const Chunk& chunk,
                                      const Lane& lane) {
    const int64_t first = narrow_offset(view, chunk.batch, chunk.row + 2 * lane.index, head);
    tokens[0] = row_at(view.data, view.dtype, first).data;
    tokens[1] = row_at(view.data, view.dtype, add_stride(first, 1, view.token_stride)).data;
  }
};

__device__ __forceinline__ void prefetch_gate(const TokenView& view, int head, const Chunk& chunk,
                                              const Lane& lane) {
  const GateRows rows(view, head, chunk, lane);
  const int count = view.present() ? chunk.count : 0;
#pragma unroll
  for (int token = 0; token < 2; ++token) {
    if (2 * lane.index + token < count) {
      ptx::prefetch_l2(rows.tokens[token]);
    }
  }
}

// Tokens past the chunk's end are `absent` too, or zero.
__device__ __forceinline__ float2 load_gate(const TokenView& view, int head, float absent,
                                            const Chunk& chunk, const Lane& lane) {
  const GateRows rows(view, head, chunk, lane);
  const int count = view.present() ? chunk.count : 0;
  const auto load = [&]<typename Stored>(int token, Stored otherwise) {
    return 2 * lane.index + token < count ? *reinterpret_cast<const Stored*>(rows.tokens[token])
                                          : otherwise;
  };
  if (element_bytes(view.dtype) == 4) {
    return make_float2(load(0, absent), load(1, absent));
  }
  const uint32_t pair = load(0, uint16_t{0}) | uint32_t{load(1, uint16_t{0})} << 16U;
  return view.dtype == DELTARULE_BF16 ? unpack<Bf16>(pair) : unpack<Half>(pair);
}

// The same, but always zero there, and nothing waits for the loads until values().
struct RawGate {
  RawScalar tokens[2];

  __device__ __forceinline__ RawGate(const TokenView& view, int head, const Chunk& chunk,
                                     const Lane& lane) {
    const int count = chunk.count;
    const GateRows rows(view, head, chunk, lane);
    tokens[0] = RawScalar({rows.tokens[0], view.dtype}, 2 * lane.index < count);
    tokens[1] = RawScalar({rows.tokens[1], view.dtype}, 2 * lane.index + 1 < count);
  }
  [[nodiscard]] __device__ __forceinline__ float2 values() const {
    return {tokens[0].value(), tokens[1].value()};
  }
};

// Of a_log or dt_bias.
__device__ __forceinline__ Row parameter_of(const ParameterView& view, const Chunk& chunk) {
  return row_at(view.data, view.dtype, chunk.decay_head * view.head_stride);
}

__device__ __forceinline__ float2 activate_betas(float2 beta, const Problem& problem,
                                                 const Chunk& chunk, const Lane& lane) {
  if (!problem.beta.present()) {
    beta = make_float2(1.0F, 1.0F);
  } else if (problem.beta_activation != DELTARULE_BETA_IDENTITY) {
#pragma unroll 1
    for (int token = 0; token < 2; ++token) {
      beta = make_float2(beta.y, erase_gate(problem, beta.x));
    }
  }
  return make_float2(2 * lane.index < chunk.count ? beta.x : 0.0F,
                     2 * lane.index + 1 < chunk.count ? beta.y : 0.0F);
}

// `parameters` are a_log and dt_bias.
__device__ __forceinline__ float2 activate_decays(float2 g, float2 parameters,
                                                  const Problem& problem) {
  if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY) {
    const float rate = gate_rate(parameters.x);
#pragma unroll 1
    for (int token = 0; token < 2; ++token) {
      g = make_float2(g.y, log_decay(problem, g.x, rate, parameters.y));
    }
  } else if (problem.g.present()) {
    g = make_float2(capped(problem, g.x), capped(problem, g.y));
  }
  return g;
}

__device__ __forceinline__ float2 read_betas(const Problem& problem, const Chunk& chunk,
                                             const Lane& lane) {
  return activate_betas(load_gate(problem.beta, chunk.erase_head, 1.0F, chunk, lane), problem,
                        chunk, lane);
}

struct ScalarGateSums {
  float sums[2];  // G, in base 2
  float betas[2];
  float end;     // G at the chunk's end
  bool chunked;  // no decay is positive, no beta negative and none NaN, and the chunk has tokens
};

// Of log decays, and of betas that are zero past the chunk's end.
__device__ __forceinline__ ScalarGateSums sum_gates(float2 g, float2 beta, const Chunk& chunk,
                                                    const Lane& lane) {
  // Deep enough to forget any state, and shallow enough for fp32 sums to keep the small decays.
  constexpr float kLog2Floor = -60.0F;
  const bool real[] = {2 * lane.index < chunk.count, 2 * lane.index + 1 < chunk.count};
  const float second_step = real[1] ? fmaxf(g.y * kLog2E, kLog2Floor) : 0.0F;
  const float first_step = real[0] ? fmaxf(g.x * kLog2E, kLog2Floor) : 0.0F;
  const float sum = prefix_sum(first_step + second_step, lane.index);
  return {{sum - second_step, sum},
          {beta.x, beta.y},
          __shfl_sync(kFullWarp, sum, 31),
          g.x <= kLargestChunkedGate && g.y <= kLargestChunkedGate && beta.x >= 0 && beta.y >= 0 &&
              chunk.count > 0};
}

template <typename Shape>
__device__ __forceinline__ void publish_gates(const ScalarGateSums& gates, float scale,
                                              Notes<Shape>& notes, const Lane& lane) {
  const auto put = [&](TokenVector& vector, const auto& entry) {
    vector.put_pair(2 * lane.index, entry(gates.sums[0], gates.betas[0]),
                    entry(gates.sums[1], gates.betas[1]));
  };
  put(notes.scales.key_scale, [](float sum, float) { return ptx::exp2(sum); });
  put(notes.scales.query_scale, [&](float sum, float) { return ptx::exp2(sum) * scale; });
  put(notes.decay.sums, [](float sum, float) { return sum; });
  put(notes.decay.column_exponent, [](float sum, float beta) { return ptx::log2(beta) - sum; });
  put(notes.decay.end.weight,
      [&](float sum, float beta) { return ptx::exp2(gates.end - sum) * (beta * kTruncationGain); });
  const float whole = __all_sync(kFullWarp, gates.chunked) != 0 ? ptx::exp2(gates.end) : -1.0F;
  if (lane.index == 0) {
    notes.decay.end.whole = whole;
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
