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

// The same, but nothing waits for the loads until values().
struct RawGate {
  RawScalar tokens[2];

  __device__ __forceinline__ RawGate(const TokenView& view, int head, const Chunk& chunk,
                                     bool wanted, const Lane& lane) {
    const int count = wanted ? chunk.count : 0;
    const GateRows rows(view, head, chunk, lane);
    tokens[0] = RawScalar({rows.tokens[0], view.dtype}, 2 * lane.index < count);
    tokens[1] = RawScalar({rows.tokens[1], view.dtype}, 2 * lane.index + 1 < count);
  }
  [[nodiscard]] __device__ __forceinline__ float2 values() const {
    return {tokens[0].value(), tokens[1].value()};
  }
};

struct DecaySums {
  float sums[2];  // G, in base 2
  float end;      // G at the chunk's end
  bool falls;     // neither gate is positive or NaN, and the chunk has tokens
};

__device__ __forceinline__ float2 activate_betas(float2 beta, const Problem& problem,
                                                 const Chunk& chunk, const Lane& lane) {
  if (problem.beta_activation != DELTARULE_BETA_IDENTITY && problem.beta.present()) {
#pragma unroll 1
    for (int token = 0; token < 2; ++token) {
      beta = make_float2(beta.y, erase_gate(problem, beta.x));
    }
  }
  return make_float2(2 * lane.index < chunk.count ? beta.x : 0.0F,
                     2 * lane.index + 1 < chunk.count ? beta.y : 0.0F);
}

__device__ __forceinline__ DecaySums sum_decays(float2 g, const Problem& problem,
                                                const Chunk& chunk, const Lane& lane) {
  // Deep enough to forget any state, and shallow enough for fp32 sums to keep the small decays.
  constexpr float kLog2Floor = -60.0F;
  if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY && chunk.count > 0) {
    const float rate = gate_rate(problem, chunk.decay_head);
    const float bias = load_parameter(problem.dt_bias, chunk.decay_head, 0);
#pragma unroll 1
    for (int token = 0; token < 2; ++token) {
      g = make_float2(g.y, log_decay(problem, g.x, rate, bias));
    }
  } else if (problem.g.present()) {
    g = make_float2(capped(problem, g.x), capped(problem, g.y));
  }
  const bool real[] = {2 * lane.index < chunk.count, 2 * lane.index + 1 < chunk.count};
  const float second_step = real[1] ? fmaxf(g.y * kLog2E, kLog2Floor) : 0.0F;
  const float first_step = real[0] ? fmaxf(g.x * kLog2E, kLog2Floor) : 0.0F;
  const float sum = prefix_sum(first_step + second_step, lane.index);
  return {{sum - second_step, sum},
          __shfl_sync(kFullWarp, sum, 31),
          g.x <= kLargestChunkedGate && g.y <= kLargestChunkedGate && chunk.count > 0};
}

__device__ __forceinline__ DecaySums read_decays(const Problem& problem, const Chunk& chunk,
                                                 const Lane& lane) {
  return sum_decays(load_gate(problem.g, chunk.decay_head, 0.0F, chunk, lane), problem, chunk,
                    lane);
}

__device__ __forceinline__ float2 read_betas(const Problem& problem, const Chunk& chunk,
                                             const Lane& lane) {
  return activate_betas(load_gate(problem.beta, chunk.erase_head, 1.0F, chunk, lane), problem,
                        chunk, lane);
}

template <typename Shape>
__device__ __forceinline__ void publish_betas(float2 beta, Notes<Shape>& notes, const Lane& lane) {
  notes.scales.beta.put_pair(2 * lane.index, beta.x * kTruncationGain, beta.y * kTruncationGain);
}

template <typename Shape>
__device__ __forceinline__ void publish_decays(const DecaySums& decay, float scale,
                                               Notes<Shape>& notes, const Lane& lane) {
  const auto put = [&](TokenVector& vector, const auto& entry) {
    vector.put_pair(2 * lane.index, entry(decay.sums[0]), entry(decay.sums[1]));
  };
  put(notes.scales.key_scale, [](float sum) { return ptx::exp2(sum); });
  put(notes.scales.query_scale, [&](float sum) { return ptx::exp2(sum) * scale; });
  put(notes.decay.sums, [](float sum) { return sum; });
  put(notes.decay.column_exponent, [](float sum) { return -sum; });
  put(notes.decay.end.weight, [&](float sum) { return ptx::exp2(decay.end - sum); });
  const float whole = __all_sync(kFullWarp, decay.falls) != 0 ? ptx::exp2(decay.end) : -1.0F;
  if (lane.index == 0) {
    notes.decay.end.whole = whole;
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
