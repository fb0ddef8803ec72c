// The gated norm, on a chunk's way from its stage to the caller's tensor. A row lies half in each
// block of the cluster.
#pragma once

#include "cuda/ops/gated_norm.cuh"
#include "cuda/prefill/fused_sm90/layer/convolve_values.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kLaneColumns = 8;
inline constexpr int kRounds = 4;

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
    const float scaled = value * factor * (kSilu ? own_half : 0.5F);
    return fmaf(scaled, ptx::tanh(own_half), scaled) * weight;
  };
  return pack<Bf16>(finish(output.x, half.x, weights.x), finish(output.y, half.y, weights.y));
}

template <bool kSilu>
__device__ __forceinline__ uint4 gated(const uint4& outputs, const uint4& gates, float factor,
                                       const float4& low, const float4& high) {
  return {gated<kSilu>(outputs.x, gates.x, factor, {low.x, low.y}),
          gated<kSilu>(outputs.y, gates.y, factor, {low.z, low.w}),
          gated<kSilu>(outputs.z, gates.z, factor, {high.x, high.y}),
          gated<kSilu>(outputs.w, gates.w, factor, {high.z, high.w})};
}

// With per-channel gates, a thread's share of a row, which kLanes neighbours take in four rounds.
template <int kLanes>
class RowShare {
 public:
  static constexpr int kRoundColumns = kLanes * kLaneColumns;

  // `column` is the thread's first.
  __device__ __forceinline__ RowShare(const Arguments& arguments, const OutputPlace& place, int row,
                                      int column)
      : problem_(arguments.problem), exists_(row < place.count) {
    const int first_weight = FusedLayer::kNormRow * table_width(problem_) + column;
    weights_ = reinterpret_cast<const float4*>(arguments.layer.filters + first_weight);
    const auto first_in = [&](const TokenView& view) {
      const int own_row = place.row + min(row, place.count - 1);
      return reinterpret_cast<uint4*>(
          static_cast<Bf16*>(view.data) +
          narrow_offset(view, place.batch, own_row, place.head, column));
    };
    raw_gates_ = first_in(problem_.serving.norm.gate);
    results_ = first_in(problem_.out);
  }

  __device__ __forceinline__ void load_gates() {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      gates_[round] = __ldcs(raw_gates_ + round * kLanes);
    }
    load_weights();
  }

  template <typename Load>
  __device__ __forceinline__ void load_outputs(const Load& load) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      outputs_[round] = load(round);
    }
  }

  // Of the outputs that the kLanes hold.
  [[nodiscard]] __device__ __forceinline__ float sum_squares() const {
    float squares = 0.0F;
#pragma unroll
    for (const uint4& outputs : outputs_) {
      squares = add_squares(squares, outputs);
    }
    return sum_lanes<1, kLanes / 2>(squares);
  }

  // `squares` is the whole row's sum.
  __device__ __forceinline__ void store(float squares) {
    const float factor = inverse_rms(problem_, squares);
    problem_.serving.norm.activation == DELTARULE_NORM_SILU ? store_rounds<true>(factor)
                                                            : store_rounds<false>(factor);
  }

 private:
  __device__ __forceinline__ void load_weights() {
    low_ = weights_[0];
    high_ = weights_[1];
    weights_ += kRoundColumns / 4;
  }

  template <bool kSilu>
  __device__ __forceinline__ void store_rounds(float factor) {
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round, results_ += kLanes) {
      const uint4 result = gated<kSilu>(outputs_[0], gates_[0], factor, low_, high_);
      if (round + 1 < kRounds) {
        load_weights();
      }
      if (exists_) {
        *results_ = result;
      }
#pragma unroll
      for (int later = 1; later < kRounds; ++later) {
        outputs_[later - 1] = outputs_[later];
        gates_[later - 1] = gates_[later];
      }
    }
  }

  const Problem& problem_;
  const float4* weights_;
  bool exists_;
  const uint4* raw_gates_;
  uint4* results_;
  float4 low_ = {}, high_ = {};  // the round's weights
  uint4 gates_[kRounds] = {};
  uint4 outputs_[kRounds] = {};
};

// With scalar gates, a thread's share of a chunk that its block prepared: eight columns from each
// block's half, in two rows.
class PreparersShare {
 public:
  __device__ __forceinline__ PreparersShare(const Arguments& arguments, const Lane& lane)
      : arguments_(arguments) {
    const float* weights = arguments.layer.filters +
                           FusedLayer::kNormRow * table_width(arguments.problem) + column(lane);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      weights_[half][0] = *reinterpret_cast<const float4*>(weights + half * kGroupColumns);
      weights_[half][1] = *reinterpret_cast<const float4*>(weights + half * kGroupColumns + 4);
    }
  }

  // Well before the outputs are there.
  __device__ __forceinline__ void load_gates(const OutputPlace& place, const Lane& lane) {
    const TokenView& view = arguments_.problem.serving.norm.gate;
    const uint4* gates = first_in(view, place, lane);
#pragma unroll
    for (int row = 0; row < kRows; ++row, gates = next_in(view, gates)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        gates_[row][half] =
            first_row(lane) + row < place.count ? __ldcs(gates + half * kRowLanes) : uint4{};
      }
    }
  }

  // Nothing waits for them yet.
  template <typename Shape>
  __device__ __forceinline__ void load_outputs(const Stage<Shape>& stage, const OutputPlace& place,
                                               const Lane& lane) {
    if (place.count > 0) {
      stage.notes.consumed.wait(stage.phase);
      ptx::acquire_shared_from_cluster();
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const uint4& unit =
          stage.tiles.values[0].template at<uint4>(first_row(lane) + row, column(lane));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        outputs_[row][half] = place.count > 0 ? ptx::RemoteBlock(half).load(unit) : uint4{};
      }
    }
  }

  // Of the outputs, in both blocks, once they are here.
  template <typename Shape>
  __device__ __forceinline__ void free_place(const Stage<Shape>& stage, const Lane& lane) {
    float squares[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      squares[row] = add_squares(add_squares(0.0F, outputs_[row][0]), outputs_[row][1]);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      factors_[row] = inverse_rms(arguments_.problem, sum_lanes<1, kRowLanes / 2>(squares[row]));
    }
    __syncwarp();
    if (lane.index < Shape::kClusterBlocks) {
      ptx::RemoteBlock(lane.index).arrive(stage.notes.normalised);
    }
  }

  __device__ __forceinline__ void store(const OutputPlace& place, const Lane& lane) {
    if (const TokenView& view = arguments_.saved_outputs; view.present()) {
      uint4* saved = first_in(view, place, lane);
#pragma unroll
      for (int row = 0; row < kRows; ++row, saved = next_in(view, saved)) {
        if (first_row(lane) + row < place.count) {
          __stcs(saved, outputs_[row][0]);
          __stcs(saved + kRowLanes, outputs_[row][1]);
        }
      }
    }
    arguments_.problem.serving.norm.activation == DELTARULE_NORM_SILU
        ? store_rows<true>(place, lane)
        : store_rows<false>(place, lane);
  }

 private:
  static constexpr int kRows = 2;
  static constexpr int kRowLanes = kGroupColumns / kLaneColumns;

  __device__ __forceinline__ static int first_row(const Lane& lane) {
    return ((lane.group & 1) * kGroupThreads + lane.thread()) / kRowLanes * kRows;
  }
  __device__ __forceinline__ static int column(const Lane& lane) {
    return (lane.index & (kRowLanes - 1)) * kLaneColumns;
  }
  __device__ __forceinline__ static uint4* first_in(const TokenView& view, const OutputPlace& place,
                                                    const Lane& lane) {
    return reinterpret_cast<uint4*>(
        static_cast<Bf16*>(view.data) +
        narrow_offset(view, place.batch, place.row + first_row(lane), place.head, column(lane)));
  }
  template <typename Unit>
  __device__ __forceinline__ static Unit* next_in(const TokenView& view, Unit* row) {
    return reinterpret_cast<Unit*>(
        add_stride(reinterpret_cast<int64_t>(row), sizeof(Bf16), view.token_stride));
  }

  template <bool kSilu>
  __device__ __forceinline__ void store_rows(const OutputPlace& place, const Lane& lane) {
    const TokenView& view = arguments_.problem.out;
    uint4* results = first_in(view, place, lane);
    const int rows = place.count - first_row(lane);
#pragma unroll 1
    for (int row = 0; row < kRows; ++row, results = next_in(view, results)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 result = gated<kSilu>(outputs_[0][half], gates_[0][half], factors_[0],
                                          weights_[half][0], weights_[half][1]);
        if (row < rows) {
          __stwb(results + half * kRowLanes, result);
        }
        outputs_[0][half] = outputs_[1][half];
        gates_[0][half] = gates_[1][half];
      }
      factors_[0] = factors_[1];
    }
  }

  const Arguments& arguments_;
  float4 weights_[2][2];
  uint4 gates_[kRows][2] = {};
  uint4 outputs_[kRows][2] = {};
  float factors_[kRows] = {};
};

// With per-channel gates, the outputs of a stage's consumed chunk, in the warpgroup that owns the
// stage. It takes its own block's columns, and the blocks exchange a sum of squares for each row.
template <bool kNormalises>
class LeavingOutputs {
 public:
  // Frees their place in the stage.
  template <typename Shape>
  __device__ __forceinline__ LeavingOutputs(const Arguments& arguments, const Stage<Shape>& stage,
                                            const Lane& lane)
      : LeavingOutputs(arguments,
                       stage.phase > 0 ? OutputPlace::of(stage.notes.chunk) : OutputPlace{}, lane) {
    if (exist_) {
      share_.load_outputs([&](int round) {
        return stage.tiles.values[0].template at<uint4>(
            row(lane), round * Share::kRoundColumns + column(lane));
      });
      squares_ = share_.sum_squares();
      if (column(lane) == 0) {
        other_block().store(ptx::shared_address(stage.notes.decay.other_outputs + row(lane)),
                            squares_, stage.notes.normalised);
      }
      share_.load_gates();
    }
    sync_group(lane);  // every warp has read the chunk and its rows
  }

  // Before the stage is handed over. `turn` counts the chunks that it has had outputs of.
  template <typename Shape>
  __device__ __forceinline__ void store(const Stage<Shape>& stage, uint32_t& turn,
                                        const Lane& lane) {
    if (exist_) {
      ptx::Mbarrier& arrived = stage.notes.normalised;
      if (lane.thread() == 0) {
        arrived.expect_bytes(sizeof(stage.notes.decay.other_outputs));
        arrived.arrive();
      }
      arrived.wait(turn++);
      share_.store(squares_ + stage.notes.decay.other_outputs[row(lane)]);
    }
  }

 private:
  using Share = RowShare<2>;

  __device__ __forceinline__ LeavingOutputs(const Arguments& arguments, const OutputPlace& place,
                                            const Lane& lane)
      : share_(arguments, place, row(lane), ptx::cluster_rank() * kGroupColumns + column(lane)),
        exist_(uniform(place.count > 0)) {}

  __device__ __forceinline__ static int row(const Lane& lane) { return lane.thread() >> 1; }
  __device__ __forceinline__ static int column(const Lane& lane) {
    return (lane.index & 1) * kLaneColumns;
  }

  Share share_;
  bool exist_;
  float squares_ = 0.0F;
};

// Without the norm, TMA stores them.
template <>
class LeavingOutputs<false> {
 public:
  __device__ __forceinline__ explicit LeavingOutputs(const auto&... /*unused*/) {}
  __device__ __forceinline__ void store(const auto&... /*unused*/) {}
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
