// The gated norm with per-channel gates, by the warpgroup that owns a stage.
#pragma once

#include "cuda/prefill/fused_sm90/layer/gated_outputs.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// A thread's share of a row, which kLanes neighbours take in four rounds.
template <int kLanes>
class RowShare {
 public:
  static constexpr int kRounds = 4;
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
      squares += sum_of_squares(outputs);
    }
    return sum_lanes<1, kLanes / 2>(squares);
  }

  // `squares` is the whole row's sum.
  __device__ __forceinline__ void store(float squares) {
    const float factor = inverse_rms<kHeadDim>(problem_, squares);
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
      const auto finish = [&](uint32_t uint4::*pair, float2 weights) {
        return normalised(outputs_[0].*pair, factor,
                          weighted_gates<kSilu>(gates_[0].*pair, weights));
      };
      const uint4 result = {
          finish(&uint4::x, {low_.x, low_.y}), finish(&uint4::y, {low_.z, low_.w}),
          finish(&uint4::z, {high_.x, high_.y}), finish(&uint4::w, {high_.z, high_.w})};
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

// The outputs of a stage's consumed chunk. The warpgroup takes its own block's columns, and the
// blocks exchange a sum of squares for each row.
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
