// The small steps between a strip's two large products:
//   U = T (w V - erase K S),  O = read Q S + P U,  S = decay S + K^T (carry U).
#pragma once

#include "cuda/sm80/strip.cuh"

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

// A strip of a tile of values or write gates.
template <typename Element>
__device__ __forceinline__ void load_strip(const std::byte* tile, int pitch, int first_column,
                                           TokenTiles& values) {
  const std::byte* first =
      tile + 2 * quad_lane() * pitch + (first_column + 2 * quad_index()) * sizeof(Element);
#pragma unroll
  for (int index = 0; index < 2 * kTokenTiles; ++index) {
    const std::byte* source = first + (index / 2 * 8 + index % 2) * pitch;
    float2 pair;
    if constexpr (kIsFloat<Element>) {
      pair = *reinterpret_cast<const float2*>(source);
    } else {
      pair = gpu::unpack<Element>(*reinterpret_cast<const uint32_t*>(source));
    }
    values[index / 2][index % 2] = pair.x;
    values[index / 2][2 + index % 2] = pair.y;
  }
}

template <typename Element>
__device__ __forceinline__ void load_written_values(const Problem& problem,
                                                    const StageLayout& layout,
                                                    const std::byte* stage, int first_column,
                                                    TokenTiles& values) {
  load_strip<Element>(stage + layout.values, layout.value_pitch, first_column, values);
  if (problem.w.present()) {
    TokenTiles gates;
    if (kIsFloat<Element> || problem.w.dtype == DELTARULE_F32) {
      load_strip<float>(stage + layout.write_gates, layout.write_gate_pitch, first_column, gates);
    } else {
      load_strip<Element>(stage + layout.write_gates, layout.write_gate_pitch, first_column, gates);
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

// Whether no entry of this lane can reach `limit` within the chunk. Decays are at most 1, so an
// entry stays under its start plus every |k| |u|.
template <typename Element, int kKeys>
__device__ __forceinline__ bool stays_within(float limit, const Strip<Element, kKeys>& strip,
                                             const ChunkRecord& record, const TokenTiles& updates) {
  constexpr float kRoundingMargin = 0.9F;
  float added[2] = {};
#pragma unroll
  for (int index = 0; index < 4 * kTokenTiles; ++index) {
    added[index % 4 / 2] += fabsf(updates[index / 4][index % 4]) *
                            record.reach[index / 4 * 8 + 2 * quad_lane() + index % 2];
  }
  const float2 largest = RangeGuard<Element>::largest_magnitudes(strip.tiles);
  const float2 bound = {largest.x + quad_sum(added[0]), largest.y + quad_sum(added[1])};
  return bound.x < kRoundingMargin * limit && bound.y < kRoundingMargin * limit;
}

template <typename Element>
__device__ __forceinline__ void store_outputs(const TokenTiles& outputs, const Rows& rows,
                                              int length, int first_column) {
  constexpr int kBytes = sizeof(Element);
  const int byte = (first_column + 2 * quad_index()) * kBytes;
  const int first_token = 2 * quad_lane();
  const int tokens_left = byte < rows.width ? length - first_token : 0;
  const Rows own = {rows.row(first_token) + byte, rows.stride};
  if (rows.aligned(2 * kBytes) && rows.width % (2 * kBytes) == 0) {
#pragma unroll
    for (int index = 0; index < 2 * kTokenTiles; ++index) {
      const int token = index / 2 * 8 + index % 2;
      const float2 pair = {outputs[index / 2][index % 2], outputs[index / 2][2 + index % 2]};
      if (token < tokens_left) {
        if constexpr (kIsFloat<Element>) {
          *reinterpret_cast<float2*>(own.row(token)) = pair;
        } else {
          *reinterpret_cast<uint32_t*>(own.row(token)) = gpu::pack<Element>(pair.x, pair.y);
        }
      }
    }
  } else {
#pragma unroll
    for (int index = 0; index < 4 * kTokenTiles; ++index) {
      const int token = index / 4 * 8 + index % 2;
      const int column = index % 4 / 2;
      if (token < tokens_left && byte + column * kBytes < rows.width) {
        reinterpret_cast<Element*>(own.row(token))[column] =
            static_cast<Element>(outputs[index / 4][index % 4]);
      }
    }
  }
}

}  // namespace deltarule::detail::sm80
