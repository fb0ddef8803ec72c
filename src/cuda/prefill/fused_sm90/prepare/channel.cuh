// The preparing role for per-channel gates. Each warpgroup owns one stage. Its lower warps have
// the shorter rows of the triangle, so they take the odd jobs.
#pragma once

#include "cuda/prefill/fused_sm90/prepare/channel_exchange.cuh"
#include "cuda/prefill/fused_sm90/prepare/norms.cuh"
#include "cuda/prefill/fused_sm90/prepare/solve.cuh"
#include "cuda/prefill/fused_sm90/producer/tma.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// The scalar beta of this thread's own token, as it is in memory.
template <typename Shape>
__device__ __forceinline__ float load_beta(const TokenView& view, const Chunk& chunk,
                                           const Lane& lane) {
  if (Shape::kChannelGates || !view.present() || own_token(lane) >= chunk.count) {
    return 1.0F;
  }
  return load_element(view.data, view.dtype,
                      chunk.offset(view, chunk.erase_head) + own_token(lane) * view.token_stride);
}

// Until `finish_scales`, two of the scales hold this block's part of the squared norms. A NaN for
// the key's spoils both blocks' systems, and so sends both to the token loop.
template <typename Shape>
__device__ __forceinline__ void start_scales(float raw_beta, bool decays, const Problem& problem,
                                             const Stage<Shape>& stage, const Lane& lane) {
  float2 squares = {};
  if (Shape::kMayNormalise && problem.l2_norm) {
    squares.x = own_square_in_panel(stage.tiles.keys[ptx::cluster_rank()], lane);
    if (!is_silent<Shape>(stage.notes.chunk)) {
      squares.y = own_square_in_panel(stage.tiles.queries[ptx::cluster_rank()], lane);
    }
  }
  squares.x = decays ? squares.x : __builtin_nanf("");
  const bool scalar = !Shape::kChannelGates && problem.beta.present();
  const int token = own_token(lane);
  if (lane.index % 4 < 2) {
    TokenScales& scales = stage.notes.scales;
    scales.beta[token] = (scalar ? erase_gate(problem, raw_beta) : 1.0F) * kTruncationGain;
    scales.key_scale[token] = squares.x;
    scales.query_scale[token] = squares.y;
    other_block().store(ptx::shared_address(stage.notes.decay.other_squares + token), squares,
                        stage.notes.exchanged);
  }
  __syncwarp();
}

template <typename Shape>
__device__ __forceinline__ void finish_scales(const Problem& problem, const Stage<Shape>& stage,
                                              const Lane& lane) {
  const int token = own_token(lane);
  if (lane.index % 4 < 2) {
    TokenScales& scales = stage.notes.scales;
    const float2 other = stage.notes.decay.other_squares[token];
    const float key = scales.key_scale[token] + other.x;
    const float query = scales.query_scale[token] + other.y;
    scales.key_scale[token] = problem.l2_norm ? inverse_norm(key) : 1.0F + key;
    scales.query_scale[token] = static_cast<float>(problem.scale) * l2_factor(problem, query);
  }
}

// GDN-2 writes w * v. The second and third warps do it, 32 rows each.
template <typename Shape>
__device__ __forceinline__ void gate_values(const TokenView& w, const Stage<Shape>& stage,
                                            const Lane& lane) {
  constexpr int kRounds = 8;
  const Chunk& chunk = stage.notes.chunk;
  if (chunk.count == 0) {
    return;
  }
  const int column = lane.index % 8 * 8;
  const int first_row = (lane.warp - 1) * 4 * kRounds + lane.index / 8;
  const auto* rows = static_cast<const uint16_t*>(w.data) + chunk.offset(w, chunk.write_head) +
                     chunk.column + column;
  uint4 gates[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int row = min(first_row + 4 * round, chunk.count - 1);
    gates[round] = __ldg(reinterpret_cast<const uint4*>(rows + row * w.token_stride));
  }
  stage.notes.values_loaded.wait(stage.phase);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    uint4& entry = stage.tiles.values[0].template at<uint4>(first_row + 4 * round, column);
    const uint4 v = entry;
    const uint4 gate = gates[round];
    entry = make_uint4(multiply_bf16(v.x, gate.x), multiply_bf16(v.y, gate.y),
                       multiply_bf16(v.z, gate.z), multiply_bf16(v.w, gate.w));
  }
}

__device__ __forceinline__ void prefetch_gates(const TokenView& view, const Chunk& chunk,
                                               const Lane& lane) {
  const int bytes = view.dtype == DELTARULE_F32 ? 4 : 2;
  const int channel = (2 * ptx::cluster_rank() + lane.index % 2) * (kGroupColumns / 2);
  const auto* line =
      static_cast<const char*>(view.data) +
      (chunk.offset(view, chunk.decay_head) + lane.index / 2 * view.token_stride + channel) * bytes;
#pragma unroll 1
  for (int row = lane.index / 2; row < chunk.count; row += 16) {
    ptx::prefetch_l2(line);
    line += 16 * bytes * view.token_stride;
  }
}

enum class Folded : uint8_t { kNoMore, kMild, kStrong };

// Fills the stage and folds the decay into it.
template <typename Shape>
__device__ __forceinline__ Folded produce_and_fold(const Arguments& arguments,
                                                   Pipeline<Shape>& pipeline, uint32_t number,
                                                   const Lane& lane) {
  const Problem& problem = arguments.problem;
  const Stage<Shape> stage = pipeline.stage(number);
  ChannelDecay& decay = stage.notes.decay;
  auto& scheduler = stage.notes.scheduler;
  const Chunk& chunk = scheduler.chunk;
  const int count = chunk.has(Chunk::kNoMore) ? -1 : chunk.count;
  const bool silent = is_silent<Shape>(chunk);
  if (lane.warp == 0) {
    copy_chunk(decay.upcoming, chunk, lane);
  }
  Gates gates;
  const float beta = load_beta<Shape>(problem.beta, chunk, lane.afresh());
  const bool decays = sum_gates(gates, problem, chunk, lane);
  const Depths depths = publish_depths(gates, decay, lane.afresh());

  // This warp would only wait for the tiles, so it looks a whole turn ahead.
  if (lane.warp == 1 && count >= 0) {
    if (ptx::elect_one()) {
      scheduler.advance(arguments, Shape::kStages);
      prefetch_tiles<Shape>(arguments.maps, scheduler.chunk);
    }
    __syncwarp();
    prefetch_gates(problem.g, scheduler.chunk, lane.afresh());
  }
  pipeline.wait_consumed(number, Shape::kStages);
  if (lane.warp == 0) {
    refill(arguments, stage, decay.upcoming, lane.afresh(), [] {});
  }
  if (count < 0) {
    return Folded::kNoMore;
  }
  if (lane.warp == kBlocks - 1) {
    if (lane.index == 0) {
      expect_parts(silent, stage);
    } else if (half_of(lane) == 1) {
      publish_chunk_decay(decay.over_chunk[ptx::cluster_rank()], depths.end, lane.afresh());
    }
    __syncwarp();
  }

  stage.notes.loaded.wait(stage.phase);
  zero_key_tail(count, stage, lane.afresh());
  start_scales(beta, decays, problem, stage, lane.afresh());
  if (Shape::kChannelGates && problem.beta_activation != DELTARULE_BETA_IDENTITY) {
    activate_erasers(problem, stage.tiles, lane.afresh());
  }
  fold_decay<Shape>(gates, depths.origin, silent, stage.tiles, lane.afresh());
  ptx::fence_async_proxy();
  sync_group();  // every warp's rows are folded
  return depths.mild ? Folded::kMild : Folded::kStrong;
}

// The system borrows the lower rows of T.
template <typename Shape>
__device__ __forceinline__ void solve_channels(Grams& grams, const Stage<Shape>& stage,
                                               const Lane& lane) {
  static_assert(sizeof(System) <= sizeof(Triangle::lower) - kBlockRowBytes);
  constexpr float kGains = kTruncationGain * kTruncationGain;  // for P, and for U
  System& system = *reinterpret_cast<System*>(stage.solution.update.lower);
  TokenScales& scales = stage.notes.scales;
  const RowPair beta(scales.beta, lane);
  const RowPair key_scale(scales.key_scale, lane);
  weigh_all(grams.keys, scales.key_scale, lane, [&](float entry, int row, float column) {
    return entry * (beta.rows[row] * key_scale.rows[row] * (-1.0F / kTruncationGain)) * column;
  });
  store_rows(system, grams.keys, lane);
  if (!is_silent<Shape>(stage.notes.chunk)) {
    const RowPair query_scale(scales.query_scale, lane);
    weigh_all(grams.queries, scales.key_scale, lane, [&](float entry, int row, float) {
      return entry * (query_scale.rows[row] * kGains);
    });
    make_causal(grams.queries, lane);
    store_rows(stage.solution.readout, grams.queries, lane);
  }

  invert_corners(system.diagonal[lane.warp], lane);
  InverseRows inverse;
  invert(inverse, system, stage, lane.afresh());
  sync_group();                    // no warp reads the system any more
  if (lane.warp == kBlocks - 2) {  // the system has spoilt a block of zeros
    stage.solution.update.store(kBlocks - 1, Block{}, lane);
  }
  store_inverse(stage.solution.update, inverse, lane.afresh());
}

template <typename Shape>
__device__ __forceinline__ void prepare_channels(const Arguments& arguments,
                                                 Pipeline<Shape>& pipeline, const Lane& lane) {
  const int owned = lane.group - Shape::kStateGroups;
  auto& scheduler = pipeline.notes[owned].scheduler;
  if (lane.thread() == 0) {
    scheduler.advance(arguments, owned + 1);
  }
  sync_group();  // the first chunk is found

  for (uint32_t number = owned;; number += Shape::kStages) {
    const Folded folded = produce_and_fold(arguments, pipeline, number, lane.afresh());
    if (folded == Folded::kNoMore) {
      return;
    }
    const Stage<Shape> stage = pipeline.stage(number);
    if (Shape::kChannelGates && !Shape::kLayer && (lane.warp == 1 || lane.warp == 2)) {
      gate_values(arguments.problem.w, stage, lane.afresh());
    }

    Grams grams;
    if (folded == Folded::kMild) {
      multiply_panels(grams, stage.tiles);
    } else {
      multiply_rows(grams, stage.tiles, stage.notes.decay, lane.afresh());
    }
    pipeline.wait_consumed(number, Shape::kSolutions);
    send_parts(grams, stage, lane.afresh());
    sync_group();  // no warp reads the keys as columns any more
    decay_keys_to_end(stage.tiles, stage.notes.decay, lane.afresh());
    ptx::fence_async_proxy();
    add_parts(grams, stage, lane.afresh());
    finish_scales(arguments.problem, stage, lane.afresh());
    sync_group();  // the panels and the scales are final
    if (lane.warp == 0) {
      if (ptx::elect_one()) {
        send_panels(stage);
      }
      await_values(stage, lane.afresh());
    }
    solve_channels(grams, stage, lane.afresh());
    stage.hand_over();
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
