// The products among one chunk's rows, which one warp forms, and their form under a scalar decay.
#pragma once

#include "core/problem.hpp"
#include "cuda/prefill/two_pass/prepare/split_slab.cuh"
#include "cuda/prefill/two_pass/rows.cuh"
#include "cuda/prefill/two_pass/token_rows.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/tf32.cuh"
#include "plan/prefill_two_pass.hpp"

namespace deltarule::detail::gpu::prefill::two_pass {

// In shared memory, before norms and scalar gates. Entries above the diagonal are arbitrary.
struct alignas(16) Gram {
  static constexpr int kPitch = kChunk + 4;

  float key_key[kChunk][kPitch];
  float query_key[kChunk][kPitch];
  float key_squares[kChunk];
  float query_squares[kChunk];
};

// One chunk of one head.
struct ChunkHead {
  ChunkRows rows;
  int head;

  [[nodiscard]] __device__ __forceinline__ Rows of(const TokenView& view, int channels) const {
    return token_rows(view, rows.batch, rows.first_row, view.head_of(head), channels);
  }
};

// A warp's rows pass through shared memory a slab of keys at a time, in the place of its Gram.
constexpr int slab_bytes(int width) { return kChunk * (width + kRowPadding); }

template <int kWidth>
__device__ __forceinline__ void load_slab(std::byte* slab, const Rows& rows, int offset,
                                          int length) {
  load_rows<kChunk, kWidth / kCopyBytes>(
      {slab, kWidth}, {rows.data + offset, rows.stride, rows.width - offset}, length);
}

__device__ __forceinline__ void wait_for_slabs() {
  ptx::commit_copies();
  ptx::wait_copies<0>();
  __syncwarp();
}

// A lane a row: starts the later slabs on their way from DRAM.
__device__ __forceinline__ void prefetch_rows(const Rows& rows, int length) {
  constexpr int kLineBytes = 128;
  if (lane_index() < length) {
#pragma unroll 1
    for (int offset = kLineBytes; offset < rows.width; offset += kLineBytes) {
      ptx::prefetch_l2(rows.row(lane_index()) + offset);
    }
  }
}

inline constexpr int kScalarSlabsBytes = 2 * slab_bytes(kScalarSlabWidth);

// 32 bytes of each row of a slab, as [sixteen rows][fragment register].
struct RowFragments {
  uint32_t words[2][4];

  __device__ __forceinline__ RowFragments(const Tile& slab, int byte) {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      ptx::load_matrices(words[block],
                         ptx::shared_address(&slab.at<std::byte>(16 * block + lane_index() % 16,
                                                                 byte + lane_index() / 16 * 16)));
    }
  }
};

// sum += (rows 16 block .. of `left`) (rows 8 column .. of `right`)^T
template <typename Element>
__device__ __forceinline__ void multiply_rows(float (&sum)[4], const RowFragments& left, int block,
                                              const RowFragments& right, int column) {
  const uint32_t(&rows)[4] = left.words[block];
  const uint32_t first = right.words[column / 2][column % 2];
  const uint32_t second = right.words[column / 2][2 + column % 2];
  if constexpr (kIsFloat<Element>) {
    multiply_add_finely(sum, sum, sum, rows, first, second);
  } else {
    ptx::mma_16x8x16<Element>(sum, rows, first, second);
  }
}

// The warps of a team take turns at the slabs, and each forms its part of the Gram.
__device__ __forceinline__ int place_in_team(int team) { return warp_index() & (team - 1); }

// Unless it is null, `split` receives the slabs of fp32 queries, and then those of the keys.
template <typename Element>
__device__ __forceinline__ void form_scalar_gram(const Problem& problem, const ChunkHead& chunk,
                                                 int team, std::byte* scratch, SplitSlab* split) {
  const Rows key_rows = chunk.of(problem.k, problem.key_dim);
  const Rows query_rows = chunk.of(problem.q, problem.key_dim);
  const Tile key_slab = {scratch, kScalarSlabWidth};
  const Tile query_slab = key_slab.from_row(kChunk);
  if (team == 1) {
    prefetch_rows(key_rows, chunk.rows.length);
    prefetch_rows(query_rows, chunk.rows.length);
  }

  float key_key[2][4][4] = {};
  float query_key[2][4][4] = {};
  float query_query[4][4] = {};
#pragma unroll 1
  for (int offset = place_in_team(team) * kScalarSlabWidth; offset < key_rows.width;
       offset += team * kScalarSlabWidth) {
    load_slab<kScalarSlabWidth>(key_slab.data, key_rows, offset, chunk.rows.length);
    load_slab<kScalarSlabWidth>(query_slab.data, query_rows, offset, chunk.rows.length);
    wait_for_slabs();
    if (kIsFloat<Element> && split != nullptr) {
#pragma unroll 1
      for (int operand = 0; operand < 2; ++operand) {
        split_slab(operand == 0 ? query_slab : key_slab,
                   split[(operand * key_rows.width + offset) / kScalarSlabWidth]);
      }
    }
#pragma unroll 1
    for (int byte = 0; byte < kScalarSlabWidth; byte += 32) {
      const RowFragments keys(key_slab, byte);
      const RowFragments queries(query_slab, byte);
#pragma unroll
      for (int column = 0; column < 4; ++column) {
#pragma unroll
        for (int block = column / 2; block < 2; ++block) {
          multiply_rows<Element>(key_key[block][column], keys, block, keys, column);       // K K^T
          multiply_rows<Element>(query_key[block][column], queries, block, keys, column);  // Q K^T
        }
        // The diagonal of Q Q^T, for the norms.
        multiply_rows<Element>(query_query[column], queries, column / 2, queries, column);
      }
    }
    __syncwarp();
  }

  Gram& gram = *reinterpret_cast<Gram*>(scratch);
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

}  // namespace deltarule::detail::gpu::prefill::two_pass
