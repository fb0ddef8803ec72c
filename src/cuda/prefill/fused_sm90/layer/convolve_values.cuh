// Convolves a chunk's values in place, where TMA has left them. A lane takes two channels down some
// of the rows.
#pragma once

#include "cuda/prefill/fused_sm90/pipeline.cuh"
#include "cuda/ptx/math.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// This lane's place in a row of FusedLayer's tables.
__device__ __forceinline__ int table_column(const Chunk& chunk, int within) {
  return chunk.head * kHeadDim + chunk.column + within;
}

__device__ __forceinline__ int64_t table_row(const Problem& problem, int64_t row) {
  return row * problem.value_heads * kHeadDim;
}

class ValueFilter {
 public:
  // Issues the loads for a warp whose rows start at `first_row` of the chunk.
  __device__ __forceinline__ ValueFilter(const Arguments& arguments, const Chunk& chunk,
                                         int first_row, const Lane& lane) {
    const Problem& problem = arguments.problem;
    const int column = table_column(chunk, 2 * lane.index);
    const auto read = [&](const float* table, int64_t row) {
      return *reinterpret_cast<const float2*>(table + table_row(problem, row) + column);
    };
#pragma unroll
    for (int row = 0; row <= FusedLayer::kBiasRow; ++row) {
      halves_[row] = read(arguments.layer.filters, row);
    }
    // The rows before come from the caller's tensor, since another warp or block overwrites theirs.
    const auto* values = static_cast<const Bf16*>(problem.v.data) +
                         chunk.offset(problem.v, chunk.head) + chunk.column + 2 * lane.index;
#pragma unroll
    for (int back = kHistoryRows; back > 0; --back) {
      const int position = chunk.row - chunk.first_row + first_row - back;
      float2& input = earlier_[kHistoryRows - back];
      if (__builtin_expect(position < 0, 0)) {
        input = read(arguments.layer.histories, (chunk.sequence + 1) * kHistoryRows + position);
      } else {
        const int row = min(first_row, chunk.count) - back;
        input = unpack<Bf16>(*reinterpret_cast<const uint32_t*>(
            values + max(row, chunk.first_row - chunk.row) * problem.v.token_stride));
      }
    }
  }

  // With h = x / 2, silu(x) = h + h tanh(h).
  __device__ __forceinline__ float2 push(uint32_t pair) {
    const float2 input = unpack<Bf16>(pair);
    float2 half = halves_[FusedLayer::kBiasRow];
#pragma unroll
    for (int tap = 0; tap <= kHistoryRows; ++tap) {
      const float2 tapped = tap < kHistoryRows ? earlier_[tap] : input;
      half = {fmaf(halves_[tap].x, tapped.x, half.x), fmaf(halves_[tap].y, tapped.y, half.y)};
    }
#pragma unroll
    for (int tap = 0; tap < kHistoryRows; ++tap) {
      earlier_[tap] = tap + 1 < kHistoryRows ? earlier_[tap + 1] : input;
    }
    return {fmaf(half.x, ptx::tanh(half.x), half.x), fmaf(half.y, ptx::tanh(half.y), half.y)};
  }

 private:
  float2 halves_[FusedLayer::kBiasRow + 1];
  float2 earlier_[kHistoryRows];
};

// By one warp, for kRows rows from `first_row` on. Those past the chunk's end become zeros, and
// GDN-2's become w * v.
template <int kRows, typename Shape>
__device__ __forceinline__ void convolve_values(const Arguments& arguments,
                                                const Stage<Shape>& stage, int first_row,
                                                const Lane& lane) {
  constexpr int kRowsInFlight = 8;
  const Chunk& chunk = stage.notes.chunk;
  const int count = chunk.count;
  if (count == 0 || chunk.has(Chunk::kTransition)) {
    return;
  }
  ValueFilter filter(arguments, chunk, first_row, lane);
  stage.notes.values_loaded.wait(stage.phase);
#pragma unroll 1
  for (int base = first_row; base < first_row + kRows; base += kRowsInFlight) {
    const auto pair_in = [&](int row) -> uint32_t& {
      return stage.tiles.values[0].matrix().from_row(base).template at<uint32_t>(
          row, 4 * lane.index & 127);
    };
    uint32_t pairs[kRowsInFlight];
    [[maybe_unused]] uint32_t gates[kRowsInFlight];
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      pairs[row] = pair_in(row);
      if constexpr (Shape::kChannelGates) {
        const TokenView& w = arguments.problem.w;
        gates[row] = __ldg(reinterpret_cast<const uint32_t*>(
            static_cast<const Bf16*>(w.data) + chunk.offset(w, chunk.write_head) +
            min(base + row, count - 1) * w.token_stride + chunk.column + 2 * lane.index));
      }
    }
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      float2 value = filter.push(pairs[row]);
      if constexpr (Shape::kChannelGates) {
        value = {value.x * unpack<Bf16>(gates[row]).x, value.y * unpack<Bf16>(gates[row]).y};
      }
      pair_in(row) = pack<Bf16>(value.x, value.y);
    }
  }
#pragma unroll 1
  for (int row = max(count, first_row); row < first_row + kRows; ++row) {
    stage.tiles.values[0].template at<uint32_t>(row, 2 * lane.index) = 0;
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
