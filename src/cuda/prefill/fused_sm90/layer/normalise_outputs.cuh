// The gated norm, on a chunk's way from its stage to the caller's tensor. The two blocks of a head
// exchange one sum of squares for each row. Eight lanes take a row, so a warp takes four in a
// round.
#pragma once

#include "cuda/ops/gated_norm.cuh"
#include "cuda/prefill/fused_sm90/layer/convolve_values.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kRoundRows = 4;
inline constexpr int kLaneColumns = 8;

// The roundings of these short sums average out over a row.
__device__ __forceinline__ float add_squares(float sum, const uint4& outputs) {
  __nv_bfloat162 squares = __hmul2(as_pair<Bf16>(outputs.x), as_pair<Bf16>(outputs.x));
  for (const uint32_t bits : {outputs.y, outputs.z, outputs.w}) {
    squares = __hfma2(as_pair<Bf16>(bits), as_pair<Bf16>(bits), squares);
  }
  const float2 pair = unpack<Bf16>(pair_bits(squares));
  return sum + (pair.x + pair.y);
}

// A lane's columns of the gate and of the output, round after round.
class OutputRows {
 public:
  __device__ __forceinline__ OutputRows(const Arguments& arguments, const OutputPlace& place,
                                        const Lane& lane)
      : problem_(arguments.problem), rows_(place.count - lane.warp * kBlock - lane.index / 8) {
    const int row = place.row + lane.warp * kBlock + lane.index / 8;
    const int column = ptx::cluster_rank() * kGroupColumns + lane.index % 8 * kLaneColumns;
    const auto first_in = [&](const TokenView& view) {
      return static_cast<Bf16*>(view.data) + place.batch * view.batch_stride +
             row * view.token_stride + place.head * view.head_stride + column;
    };
    gates_ = first_in(problem_.serving.norm.gate);
    outputs_ = first_in(problem_.out);
    const auto* weights = reinterpret_cast<const float4*>(
        arguments.layer.filters + table_row(problem_, FusedLayer::kNormRow) + column);
    reinterpret_cast<float4*>(weights_)[0] = weights[0];
    reinterpret_cast<float4*>(weights_)[1] = weights[1];
  }

  // Rounds go in order, here and in store().
  __device__ __forceinline__ uint4 load_gates(int round) {
    uint4 gates = {};
    if (round * kRoundRows < rows_) {
      gates = __ldcs(reinterpret_cast<const uint4*>(gates_));
    }
    gates_ += kRoundRows * problem_.serving.norm.gate.token_stride;
    return gates;
  }

  template <bool kSilu>
  __device__ __forceinline__ void store(int round, const uint4& outputs, const uint4& gates,
                                        float factor) {
    const uint4 result{
        gated<kSilu>(outputs.x, gates.x, factor, 0), gated<kSilu>(outputs.y, gates.y, factor, 2),
        gated<kSilu>(outputs.z, gates.z, factor, 4), gated<kSilu>(outputs.w, gates.w, factor, 6)};
    if (round * kRoundRows < rows_) {
      *reinterpret_cast<uint4*>(outputs_) = result;
    }
    outputs_ += kRoundRows * problem_.out.token_stride;
  }

 private:
  // With h = z / 2, sigmoid(z) = (1 + tanh(h)) / 2. Both halvings are exact in bf16.
  template <bool kSilu>
  [[nodiscard]] __device__ __forceinline__ uint32_t gated(uint32_t outputs, uint32_t gates,
                                                          float factor, int column) const {
    constexpr uint32_t kHalves = 0x3F003F00U;
    const uint32_t halves = pair_bits(__hmul2(as_pair<Bf16>(gates), as_pair<Bf16>(kHalves)));
    const float2 output = unpack<Bf16>(outputs);
    const float2 half = unpack<Bf16>(halves);
    const auto finish = [&](float value, float own_half, float weight) {
      const float scaled = value * factor * weight * (kSilu ? own_half : 0.5F);
      return fmaf(scaled, ptx::tanh(own_half), scaled);
    };
    return pack<Bf16>(finish(output.x, half.x, weights_[column]),
                      finish(output.y, half.y, weights_[column + 1]));
  }

  const Problem& problem_;
  int rows_;  // of the chunk, from the lane's first on
  const Bf16* gates_;
  Bf16* outputs_;
  alignas(16) float weights_[kLaneColumns];
};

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

// By a warpgroup. It calls await() before it reads the panel, and release() once each warp holds
// its 16 rows.
template <typename Await, typename Release>
__device__ __forceinline__ void normalise_chunk(const Arguments& arguments,
                                                const OutputPlace& place, ChunkPanel& panel,
                                                const SquaresExchange& exchange, const Lane& lane,
                                                const Await& await, const Release& release) {
  constexpr int kRounds = kBlock / kRoundRows;
  OutputRows rows(arguments, place, lane);
  uint4 gates[kRounds];
  uint4 outputs[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    gates[round] = rows.load_gates(round);
  }
  await();
  float squares[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    outputs[round] = panel.at<uint4>(lane.warp * kBlock + round * kRoundRows + lane.index / 8,
                                     lane.index % 8 * kLaneColumns);
    squares[round] = add_squares(0.0F, outputs[round]);
  }
  release();

#pragma unroll
  for (float& sum : squares) {
    sum = sum_lanes<1, 4>(sum);
  }
  if (lane.index % 8 == 0) {
    other_block().store(ptx::shared_address(&exchange.sent_to[lane.thread() / 8]),
                        make_float2(__uint_as_float(pack<Bf16>(squares[0], squares[1])),
                                    __uint_as_float(pack<Bf16>(squares[2], squares[3]))),
                        exchange.arrived);
  }
  if (lane.thread() == 0) {
    exchange.arrived.expect_bytes(sizeof(RowSquares));
    exchange.arrived.arrive();
  }
  exchange.arrived.wait(exchange.phase);
  const uint2 received = exchange.received[lane.thread() / 8];
  const float2 early = unpack<Bf16>(received.x);
  const float2 late = unpack<Bf16>(received.y);
  const float other[kRounds] = {early.x, early.y, late.x, late.y};
  with_activation(arguments.problem, [&](auto is_silu) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      rows.store<is_silu()>(round, outputs[round], gates[round],
                            inverse_rms(arguments.problem, squares[round] + other[round]));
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
