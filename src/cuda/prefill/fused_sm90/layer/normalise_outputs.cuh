// The gated norm, on a chunk's way from its stage to the caller's tensor. The two blocks of a head
// exchange one sum of squares for each row. Two lanes take a row, 16 columns in each round.
#pragma once

#include "cuda/ops/gated_norm.cuh"
#include "cuda/prefill/fused_sm90/layer/convolve_values.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kLaneColumns = 8;
inline constexpr int kRoundColumns = 2 * kLaneColumns;
inline constexpr int kRounds = kGroupColumns / kRoundColumns;

// The roundings of these short sums average out over a row.
__device__ __forceinline__ float add_squares(float sum, const uint4& outputs) {
  __nv_bfloat162 squares = __hmul2(as_pair<Bf16>(outputs.x), as_pair<Bf16>(outputs.x));
  for (const uint32_t bits : {outputs.y, outputs.z, outputs.w}) {
    squares = __hfma2(as_pair<Bf16>(bits), as_pair<Bf16>(bits), squares);
  }
  const float2 pair = unpack<Bf16>(pair_bits(squares));
  return sum + (pair.x + pair.y);
}

// With h = z / 2, sigmoid(z) = (1 + tanh(h)) / 2. Both halvings are exact in bf16.
template <bool kSilu>
__device__ __forceinline__ uint32_t gated(uint32_t outputs, uint32_t gates, float factor,
                                          float2 weights) {
  constexpr uint32_t kHalves = 0x3F003F00U;
  const float2 output = unpack<Bf16>(outputs);
  const float2 half =
      unpack<Bf16>(pair_bits(__hmul2(as_pair<Bf16>(gates), as_pair<Bf16>(kHalves))));
  const auto finish = [&](float value, float own_half, float weight) {
    const float scaled = value * factor * weight * (kSilu ? own_half : 0.5F);
    return fmaf(scaled, ptx::tanh(own_half), scaled);
  };
  return pack<Bf16>(finish(output.x, half.x, weights.x), finish(output.y, half.y, weights.y));
}

template <bool kSilu>
__device__ __forceinline__ uint4 gated(const uint4& outputs, const uint4& gates, float factor,
                                       const float* weights) {
  const float4 low = reinterpret_cast<const float4*>(weights)[0];
  const float4 high = reinterpret_cast<const float4*>(weights)[1];
  return {gated<kSilu>(outputs.x, gates.x, factor, {low.x, low.y}),
          gated<kSilu>(outputs.y, gates.y, factor, {low.z, low.w}),
          gated<kSilu>(outputs.z, gates.z, factor, {high.x, high.y}),
          gated<kSilu>(outputs.w, gates.w, factor, {high.z, high.w})};
}

// Calls body(whether the gate is SiLU, as a constant). Only one of the two copies ever runs.
template <typename Body>
__device__ __forceinline__ void with_activation(const Problem& problem, const Body& body) {
  problem.serving.norm.activation == DELTARULE_NORM_SILU ? body(std::true_type{})
                                                         : body(std::false_type{});
}

// One chunk's exchange of squares between the two blocks.
struct SquaresExchange {
  const RowSquares& received;
  const RowSquares& sent_to;  // as this block would address it
  ptx::Mbarrier& arrived;
  uint32_t phase;
};

// Returns the other block's sum for the thread's row.
__device__ __forceinline__ float trade(float squares, const SquaresExchange& exchange,
                                       unsigned thread) {
  const uint32_t two_rows = pack<Bf16>(squares, __shfl_xor_sync(kFullWarp, squares, 2));
  if (thread % 4 == 0) {
    other_block().store(ptx::shared_address(&exchange.sent_to[thread / 2]),
                        __uint_as_float(two_rows), exchange.arrived);
  }
  if (thread == 0) {
    exchange.arrived.expect_bytes(sizeof(RowSquares));
    exchange.arrived.arrive();
  }
  exchange.arrived.wait(exchange.phase);
  return unpack<Bf16>(exchange.received[thread / 2]).x;
}

// By a warpgroup. It calls await() before it reads the panel, and release() once it holds the rows.
template <typename Await, typename Release>
__device__ __forceinline__ void normalise_chunk(const Arguments& arguments,
                                                const OutputPlace& place, ChunkPanel& panel,
                                                const SquaresExchange& exchange, const Lane& lane,
                                                const Await& await, const Release& release) {
  const Problem& problem = arguments.problem;
  const auto thread = static_cast<unsigned>(lane.thread());
  const auto row = static_cast<int>(thread / 2);
  const auto within = static_cast<int>(thread % 2 * kLaneColumns);
  const int column = ptx::cluster_rank() * kGroupColumns + within;
  const auto first_in = [&](const TokenView& view) {
    const int own_row = place.row + min(row, place.count - 1);
    return reinterpret_cast<uint4*>(static_cast<Bf16*>(view.data) + column +
                                    narrow_offset(view, place.batch, own_row, place.head));
  };
  uint4 gates[kRounds];
  uint4 outputs[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    gates[round] = __ldcs(first_in(problem.serving.norm.gate) + 2 * round);
  }
  await();
  float squares = 0.0F;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    outputs[round] = panel.at<uint4>(row, round * kRoundColumns + within);
    squares = add_squares(squares, outputs[round]);
  }
  release();
  squares = sum_lanes<1, 1>(squares);
  const float factor = inverse_rms(problem, squares + trade(squares, exchange, thread));

  const float* weights =
      arguments.layer.filters + (FusedLayer::kNormRow * table_width(problem) + column);
  uint4* results = first_in(problem.out);
  with_activation(problem, [&](auto is_silu) {
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round, results += 2, weights += kRoundColumns) {
      const uint4 result = gated<is_silu()>(outputs[0], gates[0], factor, weights);
      if (row < place.count) {
        *results = result;
      }
#pragma unroll
      for (int later = 1; later < kRounds; ++later) {
        outputs[later - 1] = outputs[later];
        gates[later - 1] = gates[later];
      }
    }
  });
}

// Where block `rank` receives the squares for stage `index`: in a vector that it has no use for, of
// a stage whose chunks the other block prepares.
template <typename Shape>
__device__ __forceinline__ const RowSquares& borrowed_squares(Pipeline<Shape>& pipeline,
                                                              uint32_t index, int rank) {
  ScalarDecay& decay = pipeline.notes[(index & ~1U) | (rank ^ 1)].decay;
  return reinterpret_cast<const RowSquares&>(index % 2 == 0 ? decay.sums : decay.column_exponent);
}

// By a preparing warpgroup, for any chunk, even one past the last.
template <typename Shape>
__device__ __forceinline__ void drain_and_normalise(const Arguments& arguments,
                                                    Pipeline<Shape>& pipeline, uint32_t number,
                                                    const Lane& lane) {
  const Stage<Shape> stage = pipeline.stage(number);
  const uint32_t index = number % Shape::kStages;
  HeldOutputs& held = pipeline.held[index];
  stage.notes.values_loaded.wait(stage.phase);
  const OutputPlace place = held.place;
  if (place.count <= 0) {
    held.drained.arrive();
    if (lane.thread() == 0) {
      stage.notes.squared.arrive();
    }
    return;
  }
  const int rank = ptx::cluster_rank();
  normalise_chunk(
      arguments, place, stage.tiles.values[0],
      {borrowed_squares(pipeline, index, rank), borrowed_squares(pipeline, index, rank ^ 1),
       stage.notes.squared, stage.phase},
      lane, [&] { stage.notes.consumed.wait(stage.phase); }, [&] { held.drained.arrive(); });
}

// By the state warpgroup, for a chunk with outputs. `turn` counts those that it has normalised.
template <typename Shape>
__device__ __forceinline__ void release_and_normalise(const Arguments& arguments,
                                                      Pipeline<Shape>& pipeline,
                                                      const Stage<Shape>& stage, uint32_t turn,
                                                      const Lane& lane) {
  const uint32_t index = turn % Shape::kStages;
  const RowSquares& squares = pipeline.output_squares[index];
  normalise_chunk(
      arguments, OutputPlace::of(stage.notes.chunk), stage.tiles.values[0],
      {squares, squares, pipeline.notes[index].squared, turn / Shape::kStages}, lane,
      [] { sync_group(); },  // every warp's columns are staged
      [&] { stage.release(); });
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
