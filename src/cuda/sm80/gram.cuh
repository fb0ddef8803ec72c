// The products among one chunk's rows, which one warp forms, and their form under a scalar decay.
#pragma once

#include "core/problem.hpp"
#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/row_pieces.cuh"
#include "cuda/sm80/warp.cuh"
#include "cuda/tile/tf32.cuh"
#include "plan/sm80.hpp"

namespace deltarule::detail::sm80 {

// In shared memory, before norms and scalar gates. Entries above the diagonal are arbitrary.
struct alignas(16) Gram {
  static constexpr int kPitch = kChunk + 4;

  float key_key[kChunk][kPitch];
  float query_key[kChunk][kPitch];
  float key_squares[kChunk];
  float query_squares[kChunk];
  float4 row_scales[kChunk];
};

// One chunk of one head.
struct ChunkHead {
  ChunkRows rows;
  int head;

  [[nodiscard]] __device__ __forceinline__ Rows of(const TokenView& view, int channels) const {
    return token_rows(view, rows.batch, rows.first_row, head, channels);
  }
};

// sum += (pieces 2 block and 2 block + 1 of `left`) (piece `column` of `right`)^T
template <typename Element>
__device__ __forceinline__ void multiply_pieces(float (&sum)[4], const RowPieces& left, int block,
                                                const RowPieces& right, int column, int word) {
  const uint32_t(&upper)[4] = left.words[2 * block];
  const uint32_t(&lower)[4] = left.words[2 * block + 1];
  const uint32_t(&across)[4] = right.words[column];
  if constexpr (kIsFloat<Element>) {
    const gpu::LeftOperand<true> rows(
        {__uint_as_float(upper[word]), __uint_as_float(upper[word + 1]),
         __uint_as_float(lower[word]), __uint_as_float(lower[word + 1])});
    multiply_add(sum, rows, {__uint_as_float(across[word]), __uint_as_float(across[word + 1])});
  } else {
    const uint32_t rows[4] = {upper[word], lower[word], upper[word + 1], lower[word + 1]};
    ptx::mma_16x8x16<Element>(sum, rows, across[word], across[word + 1]);
  }
}

// The order of a sum over keys is free, so both operands' fragments are plain 16-byte loads.
template <typename Element>
__device__ __forceinline__ void form_scalar_gram(const Problem& problem, const ChunkHead& chunk,
                                                 Gram& gram) {
  const Rows key_rows = chunk.of(problem.k, problem.key_dim);
  const Rows query_rows = chunk.of(problem.q, problem.key_dim);
  prefetch_rows(key_rows, chunk.rows.length);
  prefetch_rows(query_rows, chunk.rows.length);

  float key_key[2][4][4] = {};
  float query_key[2][4][4] = {};
  float query_query[4][4] = {};
#pragma unroll 1
  for (int offset = 0; offset < key_rows.width; offset += 64) {
    RowPieces keys;
    RowPieces queries;
    keys.load<16>(key_rows, quad_index(), 8, chunk.rows.length, offset + 16 * quad_lane());
    queries.load<16>(query_rows, quad_index(), 8, chunk.rows.length, offset + 16 * quad_lane());
#pragma unroll
    for (int word = 0; word < 4; word += 2) {
#pragma unroll
      for (int column = 0; column < 4; ++column) {
#pragma unroll
        for (int block = column / 2; block < 2; ++block) {
          multiply_pieces<Element>(key_key[block][column], keys, block, keys, column, word);
          multiply_pieces<Element>(query_key[block][column], queries, block, keys, column, word);
        }
        multiply_pieces<Element>(query_query[column], queries, column / 2, queries, column, word);
      }
    }
  }

#pragma unroll
  for (int column = 0; column < 4; ++column) {
#pragma unroll
    for (int eighth = column; eighth < 4; ++eighth) {
      const int row = 8 * eighth + quad_index();
      const int first = 8 * column + 2 * quad_lane();
      const float* keys = key_key[eighth / 2][column] + 2 * (eighth % 2);
      const float* queries = query_key[eighth / 2][column] + 2 * (eighth % 2);
      *reinterpret_cast<float2*>(&gram.key_key[row][first]) = {keys[0], keys[1]};
      *reinterpret_cast<float2*>(&gram.query_key[row][first]) = {queries[0], queries[1]};
      if (eighth == column && row / 2 == first / 2) {
        const float* squares = query_query[column] + 2 * (eighth % 2);
        gram.key_squares[row] = row == first ? keys[0] : keys[1];
        gram.query_squares[row] = row == first ? squares[0] : squares[1];
      }
    }
  }
}

}  // namespace deltarule::detail::sm80
