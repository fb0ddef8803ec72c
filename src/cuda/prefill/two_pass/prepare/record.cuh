// Turns a chunk's products into its record. Matrices are 8x8 blocks, of which a lane holds row
// quad_index() at columns 2 quad_lane() and the next.
#pragma once

#include "cuda/ops/gates.cuh"
#include "cuda/prefill/two_pass/prepare/split_rows.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

inline constexpr int kBlocks = kChunk / 8;

__device__ __forceinline__ float running_sum(float x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float earlier = __shfl_up_sync(kFullWarp, x, distance);
    x += lane_index() >= distance ? earlier : 0.0F;
  }
  return x;
}

// The running log2 decay in two parts. The coarse one sums exactly, so that no strong decay can
// swallow a later weak one.
struct Depth {
  float coarse;
  float fine;

  static __device__ __forceinline__ Depth through_lane(float log2_decay) {
    constexpr float kFloor = -150.0F;     // decays to zero already
    constexpr float kRounder = 49152.0F;  // its last bit is 2^-8
    const float floored = log2_decay < kFloor ? kFloor : log2_decay;
    const float coarse = (floored + kRounder) - kRounder;
    return {running_sum(coarse), running_sum(floored - coarse)};
  }

  [[nodiscard]] __device__ __forceinline__ float decay_since(Depth earlier) const {
    return ptx::exp2((coarse - earlier.coarse) + (fine - earlier.fine));
  }
};

// One warp's shared memory.
struct alignas(16) RecordScratch {
  struct alignas(16) Row {
    Depth depth;
    float erase;
    float read;
  };
  struct alignas(16) Column {
    Depth depth;
    float key_scale;
    float beta;
  };

  Gram gram;
  Row rows[kChunk];
  Column columns[kChunk];
  float diagonal[kChunk][8];  // the transposed inverses of the diagonal blocks
};

// For 16-bit inputs the scan multiplies an entry, in TF32, with an operand that it leaves to be
// truncated: the entry makes up for that.
template <typename Element>
__device__ __forceinline__ void store_block(Triangle& matrix, int row, int column, float first,
                                            float second) {
  const auto stored = [](float entry) {
    return kIsFloat<Element> ? entry : rounding_to_tf32(kTf32Shrinkage * entry);
  };
  reinterpret_cast<float2*>(matrix.blocks[row * (row + 1) / 2 + column])[lane_index()] = {
      stored(first), stored(second)};
}

// Applies norms and scalar gates to the products. Q K^T goes to the record. -A, from the strictly
// lower part of K K^T, goes transposed above the diagonal, which leaves the products to other
// heads.
template <typename Element>
__device__ __forceinline__ void scale_products(RecordScratch& scratch, Triangle& attention) {
  Gram& gram = scratch.gram;
  RecordScratch::Row rows[kBlocks];
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    rows[block] = scratch.rows[8 * block + quad_index()];
  }
#pragma unroll
  for (int block_column = 0; block_column < kBlocks; ++block_column) {
    const int first = 8 * block_column + 2 * quad_lane();
    const RecordScratch::Column columns[2] = {scratch.columns[first], scratch.columns[first + 1]};
#pragma unroll
    for (int block_row = block_column; block_row < kBlocks; ++block_row) {
      const int row = 8 * block_row + quad_index();
      const float2 keys = *reinterpret_cast<const float2*>(&gram.key_key[row][first]);
      const float2 queries = *reinterpret_cast<const float2*>(&gram.query_key[row][first]);
      if (block_row == block_column) {
        __syncwarp();  // the entries above the diagonal were read too, and are now replaced
      }
      float read[2];
#pragma unroll
      for (int index = 0; index < 2; ++index) {
        const int below = block_row > block_column ? 1 : row - first - index;
        const float factor =
            columns[index].key_scale * rows[block_row].depth.decay_since(columns[index].depth);
        read[index] = below >= 0
                          ? (index == 0 ? queries.x : queries.y) * rows[block_row].read * factor
                          : 0.0F;
        if (below > 0) {
          gram.key_key[first + index][row] =
              -(index == 0 ? keys.x : keys.y) * rows[block_row].erase * factor;
        }
      }
      store_block<Element>(attention, block_row, block_column, read[0], read[1]);
    }
  }
}

// By forward substitution in fp32, a lane a column.
__device__ __forceinline__ void invert_diagonal_blocks(RecordScratch& scratch) {
  const int first = lane_index() / 8 * 8;
  float column[8];
#pragma unroll
  for (int row = 0; row < 8; ++row) {
    column[row] = row == lane_index() % 8 ? 1.0F : 0.0F;
  }
#pragma unroll
  for (int known = 0; known < 7; ++known) {
    const auto* quarters =
        reinterpret_cast<const float4*>(&scratch.gram.key_key[first + known][first]);
    const float4 low = quarters[0];
    const float4 high = quarters[1];
    const float factors[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int row = known + 1; row < 8; ++row) {
      column[row] += factors[row] * column[known];
    }
  }
  auto* stored = reinterpret_cast<float4*>(scratch.diagonal[lane_index()]);
  stored[0] = {column[0], column[1], column[2], column[3]};
  stored[1] = {column[4], column[5], column[6], column[7]};
}

// Block rows kUpper and the next of T = (I + A)^-1 Diag(beta), from the diagonal leftwards:
// T_ij = -(sum over k > j of T_ik A_kj) T_jj, in split products that keep fp32's accuracy.
template <typename Element, int kUpper>
__device__ __forceinline__ void solve_block_rows(const RecordScratch& scratch, Triangle& solve) {
  constexpr int kLower = kUpper + 1;
  const int pair = 2 * quad_lane();
  const auto right = [](const float& transposed) {
    const float2 entries = reinterpret_cast<const float2&>(transposed);
    return RightOperand<true>(entries.x, entries.y);
  };
  LeftOperand<true> known[kLower + 1];
#pragma unroll
  for (int column = kLower; column >= 0; --column) {
    float blocks[4] = {};
    if (column < kLower) {
      float sum[4] = {};
#pragma unroll
      for (int between = kLower; between > column; --between) {
        multiply_add(sum, known[between],
                     right(scratch.gram.key_key[8 * column + quad_index()][8 * between + pair]));
      }
      multiply_add(blocks, LeftOperand<true>(sum),
                   right(scratch.diagonal[8 * column + quad_index()][pair]));
    }
    if (column >= kUpper) {
      blocks[2 * (column - kUpper)] = scratch.diagonal[8 * column + pair][quad_index()];
      blocks[2 * (column - kUpper) + 1] = scratch.diagonal[8 * column + pair + 1][quad_index()];
    }
    known[column] = LeftOperand<true>(blocks);
    const float2 beta = {scratch.columns[8 * column + pair].beta,
                         scratch.columns[8 * column + pair + 1].beta};
    if (column <= kUpper) {
      store_block<Element>(solve, kUpper, column, blocks[0] * beta.x, blocks[1] * beta.y);
    }
    store_block<Element>(solve, kLower, column, blocks[2] * beta.x, blocks[3] * beta.y);
  }
}

// Takes the scalar gates of this lane's token. Returns the scalar decay over the chunk.
template <typename Element>
__device__ __forceinline__ float write_record(const Problem& problem, const ScanShape& shape,
                                              float log2_decay, float beta, RecordScratch& scratch,
                                              ChunkRecord& record) {
  const int lane = lane_index();
  const auto norm_factor = [&problem](float square) {
    return problem.l2_norm ? ptx::rsqrt(square + static_cast<float>(kL2NormEpsilon)) : 1.0F;
  };
  const float key_square = scratch.gram.key_squares[lane];
  const float key_scale = norm_factor(key_square);
  const float query_square = scratch.gram.query_squares[lane];
  const float query_scale = static_cast<float>(problem.scale) * norm_factor(query_square);
  const Depth depth = Depth::through_lane(log2_decay);
  scratch.rows[lane] = {depth, beta * key_scale, query_scale};
  scratch.columns[lane] = {depth, key_scale, beta};
  __syncwarp();

  const Depth end = scratch.rows[kChunk - 1].depth;
  const float from_start = depth.decay_since({});
  const auto plane_factor = [&shape](float square) {
    return kIsFloat<Element> && shape.splits_rows ? row_scale(square).up : 1.0F;
  };
  const float key_factor = key_scale * plane_factor(key_square);
  record.erase[lane] = key_factor * from_start;
  record.read[lane] = query_scale * plane_factor(query_square) * from_start;
  record.carry[lane] = key_factor * end.decay_since(depth);
  record.reach[lane] = key_scale * sqrtf(key_square);
  scale_products<Element>(scratch, record.attention);
  __syncwarp();
  invert_diagonal_blocks(scratch);
  __syncwarp();
  solve_block_rows<Element, 2>(scratch, record.solve);
  solve_block_rows<Element, 0>(scratch, record.solve);
  __syncwarp();
  return end.decay_since({});
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
