// The gated norm, on a chunk's way from its stage to the caller's tensor. A row lies half in each
// block of the cluster, and a thread takes 32 of its columns, in four rounds.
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

// A thread's share of a row, which kLanes neighbours take together.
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

  __device__ __forceinline__ void save_outputs(uint4* saved) const {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      __stcs(saved + round * kLanes, outputs_[round]);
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
      const uint4 result{gated<kSilu>(outputs_[0].x, gates_[0].x, factor, {low_.x, low_.y}),
                         gated<kSilu>(outputs_[0].y, gates_[0].y, factor, {low_.z, low_.w}),
                         gated<kSilu>(outputs_[0].z, gates_[0].z, factor, {high_.x, high_.y}),
                         gated<kSilu>(outputs_[0].w, gates_[0].w, factor, {high_.z, high_.w})};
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

// By the two warpgroups that prepared the chunk. They read both blocks' halves of every row.
template <typename Shape>
__device__ __forceinline__ void drain_and_normalise(const Arguments& arguments,
                                                    const OutputPlace& place,
                                                    const Stage<Shape>& stage, const Lane& lane) {
  using Share = RowShare<4>;
  const auto thread =
      static_cast<unsigned>((lane.group - Shape::kStateGroups) * kGroupThreads + lane.thread());
  const auto row = static_cast<int>(thread / 4);
  const auto column = static_cast<int>(thread % 4 * kLaneColumns);
  Share share(arguments, place, row, column);
  stage.notes.consumed.wait(stage.phase);
  ptx::acquire_shared_from_cluster();
  share.load_outputs([&](int round) {
    return ptx::RemoteBlock(round / 2).load(
        stage.tiles.values[0].template at<uint4>(row, round % 2 * Share::kRoundColumns + column));
  });
  share.load_gates();  // second, since loads return in order and the producers wait for the first
  const float squares = share.sum_squares();
  __syncwarp();
  if (lane.index < Shape::kClusterBlocks) {
    ptx::RemoteBlock(lane.index).arrive(stage.notes.normalised);
  }
  if (const TokenView& saved = arguments.saved_outputs; saved.present() && row < place.count) {
    const int64_t offset = narrow_offset(saved, place.batch, place.row + row, place.head, column);
    share.save_outputs(reinterpret_cast<uint4*>(static_cast<Bf16*>(saved.data) + offset));
  }
  share.store(squares);
}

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
