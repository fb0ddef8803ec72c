// The gated norm with scalar gates, by the two warpgroups that prepared the chunk. They read both
// halves of each row through the cluster.
#pragma once

#include "cuda/prefill/fused_sm90/layer/gated_outputs.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// A thread's share: eight columns from each block's half, in two rows.
class PreparersShare {
 public:
  __device__ __forceinline__ PreparersShare(const Arguments& arguments, const Lane& lane)
      : arguments_(arguments), row_(((lane.group & 1) * kGroupThreads + lane.thread()) >> 3) {
    const float* weights = arguments.layer.filters +
                           FusedLayer::kNormRow * table_width(arguments.problem) + column(lane);
#pragma unroll
    for (int e = 0; e < 2 * kPairs; ++e) {
      weights_[e] =
          reinterpret_cast<const float2*>(weights + e / kPairs * kGroupColumns)[e % kPairs];
    }
  }

  // Well before the outputs are there. Rows past the end repeat the last.
  __device__ __forceinline__ void load_gates(const OutputPlace& place, const Lane& lane) {
    const TokenView& view = arguments_.problem.serving.norm.gate;
    const uint4* first = first_in(view, place, lane);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      gates_[unit] = __ldcs(unit_in(view, first, min(row_of(unit), place.count - 1), unit));
    }
  }

  // Frees the outputs' place in both blocks.
  template <typename Shape>
  __device__ __forceinline__ void normalise(const Stage<Shape>& stage, const OutputPlace& place,
                                            const Lane& lane) const {
    const Problem& problem = arguments_.problem;
    stage.notes.consumed.wait(stage.phase);
    ptx::acquire_shared_from_cluster();
    const uint4* staged = &stage.tiles.values[0].template at<uint4>(row_, column(lane));
    uint4 outputs[kUnits];
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      outputs[unit] = ptx::RemoteBlock(unit % 2).load(*staged, unit / 2 * kSecondRowBytes);
    }
    float2 factors[kUnits][kPairs];
    problem.serving.norm.activation == DELTARULE_NORM_SILU ? activate<true>(factors)
                                                           : activate<false>(factors);
    float squares[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      squares[row] = sum_lanes<1, kRowLanes / 2>(sum_of_squares(outputs[2 * row]) +
                                                 sum_of_squares(outputs[2 * row + 1]));
    }
    __syncwarp();
    if (lane.index < Shape::kClusterBlocks) {
      ptx::RemoteBlock(lane.index).arrive(stage.notes.normalised);
    }

    store(problem.out, place, lane, [&](int unit) {
      const float scale = inverse_rms<kHeadDim>(problem, squares[unit / 2]);
      const uint4& bits = outputs[unit];
      const auto& gates = factors[unit];
      return uint4{normalised(bits.x, scale, gates[0]), normalised(bits.y, scale, gates[1]),
                   normalised(bits.z, scale, gates[2]), normalised(bits.w, scale, gates[3])};
    });
    if (arguments_.saved_outputs.present()) {
      store(arguments_.saved_outputs, place, lane, [&](int unit) { return outputs[unit]; });
    }
  }

 private:
  static constexpr int kUnits = 4;  // of 16 bytes: both halves of one row, and then of the other
  static constexpr int kPairs = kLaneColumns / 2;
  static constexpr int kRowLanes = kGroupColumns / kLaneColumns;
  static constexpr int kSecondRowBytes = kChunk / 2 * kPanelRowBytes;

  [[nodiscard]] __device__ __forceinline__ int row_of(int unit) const {
    return row_ + unit / 2 * (kChunk / 2);
  }
  __device__ __forceinline__ static int column(const Lane& lane) {
    return (lane.index & (kRowLanes - 1)) * kLaneColumns;
  }
  // In the chunk's first row.
  __device__ __forceinline__ static uint4* first_in(const TokenView& view, const OutputPlace& place,
                                                    const Lane& lane) {
    return reinterpret_cast<uint4*>(
        static_cast<Bf16*>(view.data) +
        narrow_offset(view, place.batch, place.row, place.head, column(lane)));
  }
  template <typename Unit>
  __device__ __forceinline__ static Unit* unit_in(const TokenView& view, Unit* first, int row,
                                                  int unit) {
    const int64_t address =
        add_stride(reinterpret_cast<int64_t>(first), row * int{sizeof(Bf16)}, view.token_stride);
    return reinterpret_cast<Unit*>(address) + unit % 2 * kRowLanes;
  }

  // The weights times the activated gates.
  template <bool kSilu>
  __device__ __forceinline__ void activate(float2 (&factors)[kUnits][kPairs]) const {
#pragma unroll
    for (int e = 0; e < kUnits * kPairs; ++e) {
      const uint4& gates = gates_[e / kPairs];
      const uint32_t pairs[] = {gates.x, gates.y, gates.z, gates.w};
      factors[e / kPairs][e % kPairs] =
          weighted_gates<kSilu>(pairs[e % kPairs], weights_[e % (2 * kPairs)]);
    }
  }

  template <typename Make>
  __device__ __forceinline__ void store(const TokenView& view, const OutputPlace& place,
                                        const Lane& lane, const Make& make) const {
    uint4* first = first_in(view, place, lane);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const uint4 bits = make(unit);
      if (row_of(unit) < place.count) {
        __stwb(unit_in(view, first, row_of(unit), unit), bits);
      }
    }
  }

  const Arguments& arguments_;
  int row_;  // the first; the second is half a chunk further
  float2 weights_[2 * kPairs];
  uint4 gates_[kUnits] = {};
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
