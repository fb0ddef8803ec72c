// The feeding role for scalar gates: each warp serves one stage, and sums its log decays.
#pragma once

#include "cuda/sm90/feeder.cuh"
#include "cuda/tile/gates.cuh"

namespace deltarule::detail::sm90 {

// The gates of tokens 2 * lane and 2 * lane + 1, as they are in memory.
struct RawGates {
  float g[2] = {0.0F, 0.0F};
  float beta[2] = {1.0F, 1.0F};
  float rate = 0;
  float bias = 0;
};

__device__ __forceinline__ void load_gate(float (&pair)[2], const TokenView& view, int head,
                                          const Chunk& chunk, const Lane& lane) {
  if (!view.present()) {
    return;
  }
  const int64_t offset = chunk.offset(view, head) + 2 * lane.index * view.token_stride;
#pragma unroll
  for (int token = 0; token < 2; ++token) {
    if (2 * lane.index + token < chunk.count) {
      pair[token] = gpu::load_element(view.data, view.dtype, offset + token * view.token_stride);
    }
  }
}

__device__ __forceinline__ RawGates load_gates(const Problem& problem, const Chunk& chunk,
                                               const Lane& lane) {
  RawGates raw;
  if (chunk.count > 0) {
    load_gate(raw.g, problem.g, chunk.decay_head, chunk, lane);
    load_gate(raw.beta, problem.beta, chunk.erase_head, chunk, lane);
    if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY) {
      raw.rate = gpu::gate_rate(problem, chunk.decay_head);
      raw.bias = gpu::load_parameter(problem.dt_bias, chunk.decay_head, 0);
    }
  }
  return raw;
}

template <typename Shape>
__device__ __forceinline__ void publish_gates(const Problem& problem, const RawGates& raw,
                                              const Stage<Shape>& stage, const Lane& lane) {
  // Deep enough to forget any state, and shallow enough for fp32 sums to keep the small decays.
  constexpr float kLog2Floor = -60.0F;
  const int count = stage.notes.walker.chunk.count;
  float step[2] = {0.0F, 0.0F};
  float beta[2] = {0.0F, 0.0F};
  bool in_range = true;
#pragma unroll
  for (int token = 0; token < 2; ++token) {
    if (2 * lane.index + token < count) {
      const float g =
          problem.g.present() ? gpu::log_decay(problem, raw.g[token], raw.rate, raw.bias) : 0.0F;
      step[token] = fmaxf(g * gpu::kLog2E, kLog2Floor);
      beta[token] = problem.beta.present() ? gpu::erase_gate(problem, raw.beta[token]) : 1.0F;
      in_range = in_range && g <= 0.0F && beta[token] >= 0.0F;
    }
  }
  if (!in_range) {
    stage.request_token_loop();
  }

  float second = step[0] + step[1];
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(kFullWarp, second, distance);
    second += lane.index >= distance ? earlier : 0.0F;
  }
  const float first = second - step[1];
  const float end = __shfl_sync(kFullWarp, second, 31);

  const auto put = [&](TokenVector& vector, const auto& entry) {
    vector.put_pair(2 * lane.index, entry(first, beta[0]), entry(second, beta[1]));
  };
  const auto scale = static_cast<float>(problem.scale);
  TokenScales& scales = stage.notes.scales;
  ScalarDecay& decay = stage.notes.decay;
  put(scales.beta, [](float, float erase) { return erase * kTruncationGain; });
  put(scales.key_scale, [](float sum, float) { return ptx::exp2(sum); });
  put(scales.query_scale, [&](float sum, float) { return ptx::exp2(sum) * scale; });
  put(decay.column_exponent, [](float sum, float) { return -sum; });
  put(decay.end_weight, [&](float sum, float) { return ptx::exp2(end - sum); });
  if (lane.index == 0) {
    decay.whole = ptx::exp2(end);
  }
}

template <typename Shape>
__device__ __forceinline__ void feed_scalar(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                            const Lane& lane) {
  if (lane.warp >= Shape::kStages) {
    return;
  }
  for (uint32_t number = lane.warp;; number += Shape::kStages) {
    const Stage<Shape> stage = pipeline.stage(number);
    auto& walker = stage.notes.walker;
    __syncwarp();
    if (ptx::elect_one()) {
      walker.advance(arguments, stage.phase == 0 ? lane.warp + 1 : Shape::kStages);
      if (stage.phase > 0) {
        prefetch_tiles<Shape>(arguments.maps, walker.chunk);
      }
    }
    __syncwarp();
    const RawGates raw = load_gates(arguments.problem, walker.chunk, lane);
    pipeline.wait_consumed(number, Shape::kStages);
    refill(arguments, stage, lane.afresh());
    publish_gates(arguments.problem, raw, stage, lane);
    stage.notes.loaded.arrive();
    if (walker.chunk.has(Chunk::kNoMore)) {
      return;
    }
  }
}

}  // namespace deltarule::detail::sm90
