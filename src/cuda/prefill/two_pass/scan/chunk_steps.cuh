// The small steps between a strip's two large products:
//   U = T (w V - erase K S),  O = read Q S + P U,  S = decay S + K^T (carry U).
#pragma once

#include "cuda/prefill/two_pass/scan/token_tiles.cuh"
#include "cuda/tile/tf32.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

__device__ __forceinline__ void scale_tokens(const TokenTiles& tiles, const float (&scales)[kChunk],
                                             TokenTiles& scaled) {
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    const float2 scale = *reinterpret_cast<const float2*>(&scales[8 * tile + 2 * quad_lane()]);
#pragma unroll
    for (int element = 0; element < 4; ++element) {
      scaled[tile][element] = tiles[tile][element] * (element % 2 == 0 ? scale.x : scale.y);
    }
  }
}

// sums += matrix tiles. 16-bit inputs use TF32 here: with bf16, similar keys cancel its rounding
// into the result, and fp16 lacks the range.
template <bool kSplit>
__device__ __forceinline__ void multiply_triangle(const Triangle& matrix, const TokenTiles& tiles,
                                                  TokenTiles& sums) {
#pragma unroll
  for (int column = 0; column < kTokenTiles; ++column) {
    const LeftOperand<kSplit> operand(tiles[column]);
#pragma unroll
    for (int row = column; row < kTokenTiles; ++row) {
      const float* block = matrix.blocks[row * (row + 1) / 2 + column];
      const float2 pair = *reinterpret_cast<const float2*>(block + 2 * lane_index());
      multiply_add(sums[row], operand, {pair.x, pair.y});
    }
  }
}

// Calls visit(pair in memory, column 2 g, column 2 g + 1) for each of this lane's tokens.
template <typename Element, typename Layout, typename Visit>
__device__ __forceinline__ void visit_strip(const Layout& tile, int first_column, TokenTiles& tiles,
                                            Visit visit) {
  const int byte = (first_column + 2 * quad_index()) * static_cast<int>(sizeof(Element));
#pragma unroll
  for (int index = 0; index < 2 * kTokenTiles; ++index) {
    visit(tile.from_row(index / 2 * 8)
              .template at<PairIn<Element>>(index % 2 + 2 * quad_lane(), byte),
          tiles[index / 2][index % 2], tiles[index / 2][2 + index % 2]);
  }
}

template <typename Element, typename Layout>
__device__ __forceinline__ void load_strip(const Layout& tile, int first_column,
                                           TokenTiles& values) {
  visit_strip<Element>(tile, first_column, values, [](auto stored, float& first, float& second) {
    const float2 pair = widen<Element>(stored);
    first = pair.x;
    second = pair.y;
  });
}

template <typename Element, typename Stage>
__device__ __forceinline__ void load_written_values(const Problem& problem, const Stage& stage,
                                                    int first_column, TokenTiles& values) {
  load_strip<Element>(stage.values(), first_column, values);
  if (problem.w.present()) {
    TokenTiles gates;
    if (kIsFloat<Element> || problem.w.dtype == DELTARULE_F32) {
      load_strip<float>(stage.write_gates(), first_column, gates);
    } else {
      load_strip<Element>(stage.write_gates(), first_column, gates);
    }
#pragma unroll
    for (int index = 0; index < 4 * kTokenTiles; ++index) {
      values[index / 4][index % 4] *= gates[index / 4][index % 4];
    }
  }
}

// Turns values into residuals.
__device__ __forceinline__ void subtract_stored(const ChunkRecord& record, const TokenTiles& stored,
                                                TokenTiles& values) {
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    const float2 erase =
        *reinterpret_cast<const float2*>(&record.erase[8 * tile + 2 * quad_lane()]);
#pragma unroll
    for (int element = 0; element < 4; ++element) {
      values[tile][element] -= (element % 2 == 0 ? erase.x : erase.y) * stored[tile][element];
    }
  }
}

// Whether an entry of this lane may reach `limit` within the chunk. Decays are at most 1, so an
// entry stays under its start plus every |k| |u|.
template <int kTiles>
__device__ __forceinline__ bool may_reach(float limit, const float (&state)[kTiles][4],
                                          const ChunkRecord& record, const TokenTiles& updates) {
  constexpr float kRoundingMargin = 0.9F;
  float added[2] = {};
#pragma unroll
  for (int index = 0; index < 4 * kTokenTiles; ++index) {
    added[index % 4 / 2] += fabsf(updates[index / 4][index % 4]) *
                            record.reach[index / 4 * 8 + 2 * quad_lane() + index % 2];
  }
  const float2 bound = {largest_magnitude(state, 0) + quad_sum(added[0]),
                        largest_magnitude(state, 1) + quad_sum(added[1])};
  return !(bound.x < kRoundingMargin * limit) || !(bound.y < kRoundingMargin * limit);  // or NaN
}

// `outputs` comes as Q S.
template <typename Element, typename Stage>
__device__ __forceinline__ void write_outputs(const Stage& stage, int first_column,
                                              const TokenTiles& updates, TokenTiles& outputs) {
  scale_tokens(outputs, stage.record().read, outputs);
  multiply_triangle<kIsFloat<Element>>(stage.record().attention, updates, outputs);
  visit_strip<Element>(
      stage.values(), first_column, outputs,
      [](auto& stored, float first, float second) { stored = narrow<Element>(first, second); });
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
