// The preparing role for per-channel gates. Each warpgroup owns one stage. Its lower warps have
// the shorter rows of the triangle, so they take the odd jobs.
#pragma once

#include "cuda/sm90/channel_gram.cuh"
#include "cuda/sm90/feeder.cuh"
#include "cuda/sm90/norms.cuh"
#include "cuda/sm90/solve.cuh"

namespace deltarule::detail::sm90 {

// The scalar beta of this thread's own token, as it is in memory.
template <typename Shape>
__device__ __forceinline__ float load_beta(const TokenView& view, const Chunk& chunk,
                                           const Lane& lane) {
  if (Shape::kChannelGates || !view.present() || own_token(lane) >= chunk.count) {
    return 1.0F;
  }
  return gpu::load_element(
      view.data, view.dtype,
      chunk.offset(view, chunk.erase_head) + own_token(lane) * view.token_stride);
}

template <typename Shape>
__device__ __forceinline__ void publish_scales(float raw_beta, const Problem& problem,
                                               const Stage<Shape>& stage, const Lane& lane) {
  const SquaredNorms squares = problem.l2_norm ? squared_norms<true>(stage, lane) : SquaredNorms{};
  const bool scalar = !Shape::kChannelGates && problem.beta.present();
  const int token = own_token(lane);
  if (lane.index % 4 < 2) {
    TokenScales& scales = stage.notes.scales;
    scales.beta[token] = (scalar ? gpu::erase_gate(problem, raw_beta) : 1.0F) * kTruncationGain;
    scales.key_scale[token] = ptx::rsqrt(squares.key);
    scales.query_scale[token] = static_cast<float>(problem.scale) * ptx::rsqrt(squares.query);
  }
  __syncwarp();
}

// GDN-2 writes w * v. Two warps do it, 32 rows each.
template <typename Shape>
__device__ __forceinline__ void gate_values(const TokenView& w, const Stage<Shape>& stage,
                                            const Lane& lane) {
  constexpr int kRounds = 8;
  const Chunk& chunk = stage.notes.chunk;
  if (chunk.has(Chunk::kTransition) || chunk.count == 0) {
    return;
  }
  const int column = lane.index % 8 * 8;
  const int first_row = lane.warp * 4 * kRounds + lane.index / 8;
  const auto* rows = static_cast<const uint16_t*>(w.data) + chunk.offset(w, chunk.write_head) +
                     chunk.column + column;
  uint4 gates[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = min(first_row + 4 * round, chunk.count - 1);
    gates[round] = __ldg(reinterpret_cast<const uint4*>(rows + row * w.token_stride));
  }
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    uint4& entry = stage.tiles.values[0].template at<uint4>(first_row + 4 * round, column);
    const uint4 v = entry;
    const uint4 gate = gates[round];
    entry = make_uint4(multiply_bf16(v.x, gate.x), multiply_bf16(v.y, gate.y),
                       multiply_bf16(v.z, gate.z), multiply_bf16(v.w, gate.w));
  }
}

// The stage is busy until its chunk is consumed, so the next one can only come as far as L2.
template <typename Shape>
__device__ __forceinline__ void prefetch_tiles(const Arguments& arguments, const Chunk& chunk) {
  const TensorMaps& maps = arguments.maps;
  if (chunk.count == 0) {
    return;
  }
  int4 at = chunk.box(chunk.key_head);
#pragma unroll 1
  for (; at.x < kHeadDim; at.x += kGroupColumns) {
    ptx::prefetch_box(maps.k, at);
    if (!chunk.has(Chunk::kSilent)) {
      ptx::prefetch_box(maps.q, at);
    }
    if constexpr (Shape::kChannelGates) {
      ptx::prefetch_box(maps.erase, chunk.box(chunk.erase_head, at.x));
    }
  }
  ptx::prefetch_box(maps.v, chunk.box(chunk.head, chunk.column));
  if constexpr (Shape::kChannelGates) {
    ptx::prefetch_box(maps.write, chunk.box(chunk.write_head, chunk.column));
  }
}

__device__ __forceinline__ void prefetch_gates(const TokenView& view, const Chunk& chunk,
                                               const Lane& lane) {
  const int bytes = view.dtype == DELTARULE_F32 ? 4 : 2;
  const auto* line = static_cast<const char*>(view.data) +
                     (chunk.offset(view, chunk.decay_head) + lane.row() * view.token_stride +
                      lane.index % 4 * (kHeadDim / 4)) *
                         bytes;
#pragma unroll 1
  for (int row = lane.row(); row < chunk.count; row += 8, line += 8 * bytes * view.token_stride) {
    ptx::prefetch_l2(line);
  }
}

// Feeds the stage and folds the decay into it. Returns false when there are no more chunks.
template <typename Shape>
__device__ __forceinline__ bool feed_and_fold(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                              uint32_t number, const Lane& lane) {
  const Problem& problem = arguments.problem;
  const Stage<Shape> stage = pipeline.stage(number);
  const Chunk& chunk = stage.notes.walker.chunk;
  BlockGates gates;
  const bool decays = sum_gates(gates, problem, chunk, lane);
  const float beta = load_beta<Shape>(problem.beta, chunk, lane.afresh());

  pipeline.wait_consumed(number, Shape::kStages);
  if (lane.warp == 0) {
    refill(arguments, stage, lane.afresh());
    stage.notes.loaded.arrive();
  }
  if (chunk.has(Chunk::kNoMore)) {
    return false;
  }
  Channels origin;
  publish_depths(origin, gates, stage.notes.decay, lane.afresh());

  stage.notes.loaded.wait(stage.phase);
  if (!decays) {
    stage.request_token_loop();
  }
  zero_tail(stage, lane.afresh());
  publish_scales(beta, problem, stage, lane.afresh());
  if (Shape::kChannelGates && problem.beta_activation != DELTARULE_BETA_IDENTITY) {
    activate_erasers(problem, stage.tiles.erasers, lane.afresh());
  }
  fold_decay(gates, origin, stage, lane.afresh());
  sync_group();
  return true;
}

// The system borrows the lower rows of T.
template <typename Shape>
__device__ __forceinline__ void solve_channels(const Grams& grams, const Stage<Shape>& stage,
                                               const Lane& lane) {
  static_assert(sizeof(System) <= sizeof(Triangle::lower) - kBlockRowBytes);
  System& system = *reinterpret_cast<System*>(stage.solution.update.lower);
  const TokenScales& scales = stage.notes.scales;
  float system_rows[2];
  float readout_rows[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int token = lane.warp * kBlock + lane.row() + 8 * row;
    system_rows[row] = scales.beta[token] * scales.key_scale[token] * (-1.0F / kTruncationGain);
    readout_rows[row] = scales.query_scale[token] * kTruncationGain;
  }
  publish_system(
      system, grams.keys, scales.key_scale, lane,
      [&](float entry, int row, float column) { return entry * system_rows[row] * column; });
  publish_readout(
      stage.solution.readout, grams.queries, scales.key_scale, lane,
      [&](float entry, int row, float column) { return entry * readout_rows[row] * column; });
  invert_corners(system.diagonal[lane.warp], lane);
  publish_update(system, stage, lane.afresh());
  decay_keys_to_end(lane.warp, stage, lane.afresh());
  stage.hand_over();
}

template <typename Shape>
__device__ __forceinline__ void prepare_channels(const Arguments& arguments,
                                                 Pipeline<Shape>& pipeline, const Lane& lane) {
  const int owned = lane.group - Shape::kStateGroups;
  auto& walker = pipeline.notes[owned].walker;
  if (lane.thread() == 0) {
    walker.advance(arguments, owned + 1);
  }
  sync_group();

  for (uint32_t number = owned; feed_and_fold(arguments, pipeline, number, lane.afresh());
       number += Shape::kStages) {
    const Stage<Shape> stage = pipeline.stage(number);
    if (lane.warp == 0) {
      if (ptx::elect_one()) {
        walker.advance(arguments, Shape::kStages);
        prefetch_tiles<Shape>(arguments, walker.chunk);
      }
      __syncwarp();
      prefetch_gates(arguments.problem.g, walker.chunk, lane.afresh());
    }
    if (Shape::kChannelGates && lane.warp < 2) {
      gate_values(arguments.problem.w, stage, lane.afresh());
    }

    Grams grams;
    multiply_rows(grams, stage, lane.afresh());
    pipeline.wait_consumed(number, Shape::kSolutions);
    solve_channels(grams, stage, lane.afresh());
  }
}

}  // namespace deltarule::detail::sm90
