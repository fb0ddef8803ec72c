// Scalar gates, from memory to a stage's scales. A warp takes a chunk, and each lane its tokens
// 2 * lane and 2 * lane + 1.
#pragma once

#include "cuda/ops/gate_range.cuh"
#include "cuda/ops/gates.cuh"
#include "cuda/prefill/fused_sm90/layer/convolve_values.cuh"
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

// Tokens past the chunk's end are zero. Nothing waits for the loads until values().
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

__device__ __forceinline__ float2 activate_betas(float2 beta, const Problem& problem) {
  return problem.beta.present() ? float2{erase_gate(problem, beta.x), erase_gate(problem, beta.y)}
                                : float2{1.0F, 1.0F};
}

// `parameters` are a_log and dt_bias.
__device__ __forceinline__ float2 activate_decays(float2 g, float2 parameters,
                                                  const Problem& problem) {
  if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY) {
    const FoldedGate gate = FoldedGate::of(problem, parameters.x);
    const float bias = gate.folded_bias(parameters.y);
    gate.with_activation(problem, [&](const auto& activation) {
      g = {activation(g.x, bias), activation(g.y, bias)};
    });
  }
  return {capped(problem, g.x), capped(problem, g.y)};
}

struct TokenGates {
  float2 decays;  // their logarithms
  float2 betas;
};

__device__ __forceinline__ TokenGates read_gates(const Problem& problem, float2 parameters,
                                                 const Chunk& chunk, const Lane& lane) {
  const RawGate g(problem.g, chunk.decay_head, chunk, lane);
  const RawGate beta(problem.beta, chunk.erase_head, chunk, lane);
  return {activate_decays(g.values(), parameters, problem), activate_betas(beta.values(), problem)};
}

// A layer's are activated already.
__device__ __forceinline__ TokenGates read_layer_gates(const Arguments& arguments,
                                                       const Chunk& chunk, const Lane& lane) {
  const Problem& problem = arguments.problem;
  const auto load = [&](int token) {
    const unsigned head = chunk.batch * problem.value_heads + chunk.head;
    const auto* pairs = reinterpret_cast<const float2*>(arguments.layer.gates);
    return token < chunk.count
               ? pairs[head * static_cast<unsigned>(problem.tokens) + chunk.row + token]
               : float2{};
  };
  const float2 first = load(2 * lane.index);
  const float2 second = load(2 * lane.index + 1);
  return {{first.x, second.x}, {first.y, second.y}};
}

struct ScalarGateSums {
  float2 sums;  // G, in base 2; NaN after a log decay that the chunked form cannot take
  float2 betas;
  float end;  // G at the chunk's end
};

// Tokens past the chunk's end neither decay nor write.
__device__ __forceinline__ ScalarGateSums sum_gates(const TokenGates& gates, int count,
                                                    const Lane& lane) {
  // Deep enough to forget any state, and shallow enough for fp32 sums to keep the small decays.
  constexpr float kLog2Floor = -60.0F;
  const auto step = [](float decay) {
    return decay <= kLargestChunkedGate ? fmaxf(decay * kLog2E, kLog2Floor) : __builtin_nanf("");
  };
  const auto of_chunk = [&](float first, float second) {
    return float2{2 * lane.index < count ? first : 0.0F,
                  2 * lane.index + 1 < count ? second : 0.0F};
  };
  const float2 steps = of_chunk(step(gates.decays.x), step(gates.decays.y));
  const float sum = prefix_sum(steps.x + steps.y, lane.index);
  return {{sum - steps.y, sum},
          of_chunk(gates.betas.x, gates.betas.y),
          __shfl_sync(kFullWarp, sum, 31)};
}

template <typename Shape>
__device__ __forceinline__ void publish_gates(const ScalarGateSums& gates, int count, float scale,
                                              Notes<Shape>& notes, const Lane& lane) {
  const auto put = [&](TokenVector& vector, const auto& entry) {
    vector.put_pair(2 * lane.index, entry(gates.sums.x, gates.betas.x),
                    entry(gates.sums.y, gates.betas.y));
  };
  put(notes.scales.key_scale, [](float sum, float) { return ptx::exp2(sum); });
  put(notes.scales.query_scale, [&](float sum, float) { return ptx::exp2(sum) * scale; });
  put(notes.decay.sums, [](float sum, float) { return sum; });
  put(notes.decay.column_exponent, [](float sum, float beta) { return ptx::log2(beta) - sum; });
  put(notes.decay.end.weight,
      [&](float sum, float beta) { return ptx::exp2(gates.end - sum) * (beta * kTruncationGain); });
  const bool chunked = gates.betas.x >= 0 && gates.betas.y >= 0 && !isnan(gates.end) && count > 0;
  const float whole = __all_sync(kFullWarp, chunked) != 0 ? ptx::exp2(gates.end) : -1.0F;
  if (lane.index == 0) {
    notes.decay.end.whole = whole;
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
