// The small steps between a strip's two large products:
//   U = T (w V - erase K S),  O = read Q S + P U,  S = decay S + K^T (carry U).
#pragma once

#include "cuda/sm80/movers.cuh"
#include "cuda/sm80/strip.cuh"
#include "cuda/tile/tf32.cuh"

namespace deltarule::detail::sm80 {

__device__ __forceinline__ void scale_tokens(TokenTiles& tiles, const float (&scales)[kChunk]) {
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    const float2 scale = *reinterpret_cast<const float2*>(&scales[8 * tile + 2 * quad_lane()]);
    tiles[tile][0] *= scale.x;
    tiles[tile][1] *= scale.y;
    tiles[tile][2] *= scale.x;
    tiles[tile][3] *= scale.y;
  }
}

// sums += matrix tiles. 16-bit inputs use TF32 here: with bf16, similar keys cancel its rounding
// into the result, and fp16 lacks the range.
template <bool kSplit>
__device__ __forceinline__ void multiply_triangle(const Triangle& matrix, const TokenTiles& tiles,
                                                  TokenTiles& sums) {
#pragma unroll
  for (int column = 0; column < kTokenTiles; ++column) {
    const gpu::LeftOperand<kSplit> operand(tiles[column]);
#pragma unroll
    for (int row = column; row < kTokenTiles; ++row) {
      const float* block = matrix.blocks[row * (row + 1) / 2 + column];
      const float2 pair = *reinterpret_cast<const float2*>(block + 2 * lane_index());
      multiply_add(sums[row], operand, {pair.x, pair.y});
    }
  }
}

// Calls visit(pair in memory, column 2 g, column 2 g + 1) for each of this lane's tokens.
template <typename Element, typename Visit>
__device__ __forceinline__ void visit_strip(const Tile& tile, int first_column, TokenTiles& tiles,
                                            Visit visit) {
  using Pair = std::conditional_t<kIsFloat<Element>, float2, uint32_t>;
  const int byte = (first_column + 2 * quad_index()) * static_cast<int>(sizeof(Element));
#pragma unroll
  for (int index = 0; index < 2 * kTokenTiles; ++index) {
    visit(tile.at<Pair>(index / 2 * 8 + index % 2 + 2 * quad_lane(), byte),
          tiles[index / 2][index % 2], tiles[index / 2][2 + index % 2]);
  }
}

template <typename Element>
__device__ __forceinline__ void load_strip(const Tile& tile, int first_column, TokenTiles& values) {
  visit_strip<Element>(tile, first_column, values, [](auto stored, float& first, float& second) {
    float2 pair;
    if constexpr (kIsFloat<Element>) {
      pair = stored;
    } else {
      pair = gpu::unpack<Element>(stored);
    }
    first = pair.x;
    second = pair.y;
  });
}

template <typename Element>
__device__ __forceinline__ void load_written_values(const Problem& problem,
                                                    const Stage<Element>& stage, int first_column,
                                                    TokenTiles& values) {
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

template <typename Element>
__device__ __forceinline__ void solve_updates(const ChunkRecord& record, const TokenTiles& values,
                                              const TokenTiles& stored, TokenTiles& updates) {
  TokenTiles residuals;
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
    const float2 erase =
        *reinterpret_cast<const float2*>(&record.erase[8 * tile + 2 * quad_lane()]);
#pragma unroll
    for (int element = 0; element < 4; ++element) {
      residuals[tile][element] = fmaf(element % 2 == 0 ? -erase.x : -erase.y, stored[tile][element],
                                      values[tile][element]);
      updates[tile][element] = 0;
    }
  }
  multiply_triangle<kIsFloat<Element>>(record.solve, residuals, updates);
}

// Whether an entry of this lane may reach `limit` within the chunk. Decays are at most 1, so an
// entry stays under its start plus every |k| |u|.
template <typename Element, int kKeys>
__device__ __forceinline__ bool may_reach(float limit, const Strip<Element, kKeys>& strip,
                                          const ChunkRecord& record, const TokenTiles& updates) {
  constexpr float kRoundingMargin = 0.9F;
  float added[2] = {};
#pragma unroll
  for (int index = 0; index < 4 * kTokenTiles; ++index) {
    added[index % 4 / 2] += fabsf(updates[index / 4][index % 4]) *
                            record.reach[index / 4 * 8 + 2 * quad_lane() + index % 2];
  }
  const float2 bound = {largest_magnitude(strip.tiles, 0) + quad_sum(added[0]),
                        largest_magnitude(strip.tiles, 1) + quad_sum(added[1])};
  return !(bound.x < kRoundingMargin * limit) || !(bound.y < kRoundingMargin * limit);  // or NaN
}

// `outputs` comes as Q S.
template <typename Element>
__device__ __forceinline__ void write_outputs(const Stage<Element>& stage, int first_column,
                                              const TokenTiles& updates, TokenTiles& outputs) {
  scale_tokens(outputs, stage.record().read);
  multiply_triangle<kIsFloat<Element>>(stage.record().attention, updates, outputs);
  visit_strip<Element>(stage.values(), first_column, outputs,
                       [](auto& stored, float first, float second) {
                         if constexpr (kIsFloat<Element>) {
                           stored = {first, second};
                         } else {
                           stored = gpu::pack<Element>(first, second);
                         }
                       });
}

}  // namespace deltarule::detail::sm80
