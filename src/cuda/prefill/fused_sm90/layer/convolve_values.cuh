// Convolves a chunk's values in place, where TMA has left them. A lane takes two channels down some
// of the rows.
#pragma once

#include "cuda/prefill/fused_sm90/pipeline.cuh"
#include "cuda/ptx/math.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// The layer's code must fit the instruction cache beside the other roles', so its strides have 32
// bits and its loops are short.
__device__ __forceinline__ int64_t add_stride(int64_t offset, int count, int64_t stride) {
  return ptx::multiply_add_wide(count, static_cast<int32_t>(stride), offset);
}

__device__ __forceinline__ int64_t narrow_offset(const TokenView& view, int batch, int row,
                                                 int head, unsigned column = 0) {
  const int64_t in_entry =
      add_stride(add_stride(column, head, view.head_stride), row, view.token_stride);
  return add_stride(in_entry, batch, view.batch_stride);
}

// Of FusedLayer's tables.
__device__ __forceinline__ int table_width(const Problem& problem) {
  return problem.value_heads * kHeadDim;
}

// Half of each tap and half the bias, for a lane's two channels of the chunk's head.
struct ValueWeights {
  float2 halves[FusedLayer::kBiasRow + 1] = {};

  ValueWeights() = default;
  __device__ __forceinline__ ValueWeights(const Arguments& arguments, const Chunk& chunk,
                                          const Lane& lane) {
    const int column = chunk.head * kHeadDim + chunk.column + 2 * lane.index;
#pragma unroll
    for (int row = 0; row <= FusedLayer::kBiasRow; ++row) {
      halves[row] = *reinterpret_cast<const float2*>(
          arguments.layer.filters + (row * table_width(arguments.problem) + column));
    }
  }
};

class ValueFilter {
 public:
  // Issues the loads for a warp whose rows start at `first_row` of the chunk.
  __device__ __forceinline__ ValueFilter(const Arguments& arguments, const ValueWeights& weights,
                                         const Chunk& chunk, int first_row, const Lane& lane)
      : weights_(weights) {
    const Problem& problem = arguments.problem;
    const int within = chunk.column + 2 * lane.index;
    const int column = chunk.head * kHeadDim + within;
    // The rows before come from the caller's tensor, since another warp or block overwrites theirs.
    const int row = chunk.row + min(first_row, chunk.count);
    const char* first = reinterpret_cast<const char*>(
        static_cast<const Bf16*>(problem.v.data) +
        narrow_offset(problem.v, chunk.batch, row, chunk.head, within));
    const auto input = [&](int back) {
      const int64_t address = add_stride(reinterpret_cast<int64_t>(first),
                                         -back * int{sizeof(Bf16)}, problem.v.token_stride);
      return unpack<Bf16>(__ldg(reinterpret_cast<const uint32_t*>(address)));
    };
    const int position = row - chunk.first_row;
    if (__builtin_expect(position >= kHistoryRows, 1)) {
#pragma unroll
      for (int back = kHistoryRows; back > 0; --back) {
        earlier_[kHistoryRows - back] = input(back);
      }
      return;
    }
#pragma unroll 1
    for (int back = kHistoryRows; back > 0; --back) {
      const int64_t history = (chunk.sequence + 1) * kHistoryRows + position - back;
      remember(back <= position
                   ? input(back)
                   : *reinterpret_cast<const float2*>(arguments.layer.histories +
                                                      history * table_width(problem) + column));
    }
  }

  // With h = x / 2, silu(x) = h + h tanh(h).
  __device__ __forceinline__ float2 push(float2 input) {
    const auto& halves = weights_.halves;
    float2 half = halves[FusedLayer::kBiasRow];
#pragma unroll
    for (int tap = 0; tap <= kHistoryRows; ++tap) {
      const float2 tapped = tap < kHistoryRows ? earlier_[tap] : input;
      half = {fmaf(halves[tap].x, tapped.x, half.x), fmaf(halves[tap].y, tapped.y, half.y)};
    }
    remember(input);
    return {fmaf(half.x, ptx::tanh(half.x), half.x), fmaf(half.y, ptx::tanh(half.y), half.y)};
  }

 private:
  __device__ __forceinline__ void remember(float2 input) {
#pragma unroll
    for (int tap = 0; tap < kHistoryRows; ++tap) {
      earlier_[tap] = tap + 1 < kHistoryRows ? earlier_[tap + 1] : input;
    }
  }

  const ValueWeights& weights_;
  float2 earlier_[kHistoryRows] = {};
};

// By one warp, for kRows rows from `first_row` on. Those past the chunk's end become zeros, and
// GDN-2's become w * v.
template <int kRows, typename Shape>
__device__ __forceinline__ void convolve_values(const Arguments& arguments,
                                                const ValueWeights& weights,
                                                const Stage<Shape>& stage, const Chunk& chunk,
                                                int first_row, const Lane& lane) {
  constexpr int kRowsInFlight = 4;
  const int count = chunk.count;
  ValueFilter filter(arguments, weights, chunk, first_row, lane);
  stage.notes.values_loaded.wait(stage.phase);
  // Within four rows, the swizzle only flips bits of the first one's address.
  std::byte* const panel = stage.tiles.values[0].bytes;
  const auto pair_in = [&](int first, int row) -> uint32_t& {
    return *reinterpret_cast<uint32_t*>(panel + (first ^ row * 16) + row * kPanelRowBytes);
  };
  constexpr int kRoundBytes = kRowsInFlight * kPanelRowBytes;
  int first = swizzled(first_row, 4 * lane.index);
  uint32_t pairs[kRowsInFlight];
#pragma unroll
  for (int row = 0; row < kRowsInFlight; ++row) {
    pairs[row] = pair_in(first, row);
  }
#pragma unroll 1
  for (int base = first_row; base < first_row + kRows; base += kRowsInFlight) {
    const int next = (first ^ kRowsInFlight * 16) + kRoundBytes;
    [[maybe_unused]] uint32_t gates[kRowsInFlight];
    float2 values[kRowsInFlight];
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      values[row] = unpack<Bf16>(pairs[row]);
      if (base + kRowsInFlight < first_row + kRows) {
        pairs[row] = pair_in(next, row);
      }
      if constexpr (Shape::kChannelGates) {
        const TokenView& w = arguments.problem.w;
        gates[row] = __ldg(reinterpret_cast<const uint32_t*>(
            static_cast<const Bf16*>(w.data) +
            narrow_offset(w, chunk.batch, chunk.row + min(base + row, count - 1), chunk.write_head,
                          chunk.column + 2 * lane.index)));
      }
    }
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      float2 value = filter.push(values[row]);
      if constexpr (Shape::kChannelGates) {
        value = {value.x * unpack<Bf16>(gates[row]).x, value.y * unpack<Bf16>(gates[row]).y};
      }
      pair_in(first, row) = pack<Bf16>(value.x, value.y);
    }
    first = next;
  }
#pragma unroll 1
  for (int row = max(count, first_row); row < first_row + kRows; ++row) {
    stage.tiles.values[0].template at<uint32_t>(row, 2 * lane.index) = 0;
  }
}

// The same for a warp that keeps no weights.
template <int kRows, typename Shape>
__device__ __forceinline__ void convolve_values(const Arguments& arguments,
                                                const Stage<Shape>& stage, int first_row,
                                                const Lane& lane) {
  const Chunk& chunk = stage.notes.chunk;
  if (chunk.count > 0) {
    convolve_values<kRows>(arguments, ValueWeights(arguments, chunk, lane), stage, chunk, first_row,
                           lane);
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
