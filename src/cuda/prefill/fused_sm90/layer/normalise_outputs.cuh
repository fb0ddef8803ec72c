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

__device__ __forceinline__ bool has_outputs(const Chunk& chunk) {
  return chunk.count > 0 && !chunk.has(Chunk::kSilent);
}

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
  __device__ __forceinline__ OutputRows(const Arguments& arguments, const Chunk& chunk,
                                        int first_row, const Lane& lane)
      : problem_(arguments.problem), rows_(chunk.count - first_row - lane.index / 8) {
    const int row = first_row + lane.index / 8;
    const int column = lane.index % 8 * kLaneColumns;
    const auto first_in = [&](const TokenView& view) {
      return static_cast<Bf16*>(view.data) + chunk.offset(view, chunk.head) +
             row * view.token_stride + chunk.column + column;
    };
    gates_ = first_in(problem_.serving.norm.gate);
    outputs_ = first_in(problem_.out);
    const auto* weights = reinterpret_cast<const float4*>(
        arguments.layer.filters + table_row(problem_, FusedLayer::kNormRow) + chunk.column +
        column);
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

// Where block `rank` receives the squares for stage `index`: in a vector that it has no use for, of
// a stage whose chunks the other block prepares.
template <typename Shape>
__device__ __forceinline__ float2* squares_place(Pipeline<Shape>& pipeline, int index, int rank) {
  ScalarDecay& decay = pipeline.notes[(index & ~1) | (rank ^ 1)].decay;
  return reinterpret_cast<float2*>((index % 2 == 0 ? decay.sums : decay.column_exponent).entries);
}

// By the stage's producer warp. `turn` counts the chunks that it has normalised.
template <typename Shape>
__device__ __forceinline__ void normalise_by_warp(const Arguments& arguments,
                                                  Pipeline<Shape>& pipeline,
                                                  const Stage<Shape>& stage, const Chunk& chunk,
                                                  uint32_t turn, const Lane& lane) {
  constexpr int kRounds = kChunk / kRoundRows;
  constexpr int kRoundsInFlight = 4;
  ChunkPanel& panel = stage.tiles.values[0];
  OutputRows rows(arguments, chunk, 0, lane);
  uint4 gates[kRoundsInFlight];
#pragma unroll
  for (int round = 0; round < kRoundsInFlight; ++round) {
    gates[round] = rows.load_gates(round);
  }

  float2 squares = {};  // of rows `lane` and `lane` + 32
#pragma unroll 4
  for (int column = 0; column < kPanelColumns; column += kLaneColumns) {
    squares.x = add_squares(squares.x, panel.at<uint4>(lane.index, column));
    squares.y = add_squares(squares.y, panel.at<uint4>(lane.index + 32, column));
  }
  ptx::Mbarrier& squared = stage.notes.squared;
  const int rank = ptx::cluster_rank();
  other_block().store(
      ptx::shared_address(squares_place(pipeline, lane.warp, rank ^ 1) + lane.index), squares,
      squared);
  if (lane.index == 0) {
    squared.expect_bytes(sizeof(TokenVector));
    squared.arrive();
  }
  squared.wait(turn);
  const float2 other = squares_place(pipeline, lane.warp, rank)[lane.index];
  const float early = inverse_rms(arguments.problem, squares.x + other.x);
  const float late = inverse_rms(arguments.problem, squares.y + other.y);

  with_activation(arguments.problem, [&](auto is_silu) {
#pragma unroll 1
    for (int base = 0; base < kRounds; base += kRoundsInFlight) {
#pragma unroll
      for (int step = 0; step < kRoundsInFlight; ++step) {
        const int round = base + step;
        const int row = round * kRoundRows + lane.index / 8;
        const uint4 own_gates = gates[step];
        gates[step] = rows.load_gates(round + kRoundsInFlight);
        rows.store<is_silu()>(round, panel.at<uint4>(row, lane.index % 8 * kLaneColumns), own_gates,
                              __shfl_sync(kFullWarp, base < kRounds / 2 ? early : late, row));
      }
    }
  });
}

// By the state warpgroup, which releases the stage as soon as each warp holds 16 rows. `turn`
// counts the chunks that it has normalised.
template <typename Shape>
__device__ __forceinline__ void release_and_normalise(const Arguments& arguments,
                                                      Pipeline<Shape>& pipeline,
                                                      const Stage<Shape>& stage, uint32_t turn,
                                                      const Lane& lane) {
  constexpr int kRounds = kBlock / kRoundRows;
  OutputRows rows(arguments, stage.notes.chunk, lane.warp * kBlock, lane);
  uint4 gates[kRounds];
  uint4 outputs[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    gates[round] = rows.load_gates(round);
  }
  sync_group();  // every warp's columns are staged
  float squares[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    outputs[round] = stage.tiles.values[0].template at<uint4>(
        lane.warp * kBlock + round * kRoundRows + lane.index / 8, lane.index % 8 * kLaneColumns);
    squares[round] = add_squares(0.0F, outputs[round]);
  }
  stage.release();

#pragma unroll
  for (float& sum : squares) {
    sum = sum_lanes<1, 4>(sum);
  }
  ptx::Mbarrier& squared = pipeline.notes[turn % Shape::kStages].squared;
  const uint2& received = pipeline.output_squares[turn % Shape::kStages][lane.thread() / 8];
  if (lane.index % 8 == 0) {
    other_block().store(ptx::shared_address(&received),
                        make_float2(__uint_as_float(pack<Bf16>(squares[0], squares[1])),
                                    __uint_as_float(pack<Bf16>(squares[2], squares[3]))),
                        squared);
  }
  if (lane.thread() == 0) {
    squared.expect_bytes(sizeof(pipeline.output_squares[0]));
    squared.arrive();
  }
  squared.wait(turn / Shape::kStages);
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

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
