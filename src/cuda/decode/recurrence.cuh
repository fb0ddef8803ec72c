// The recurrence on a StateTile, from records in shared memory.
#pragma once

#include "core/record.hpp"
#include "cuda/decode/staging.cuh"
#include "cuda/decode/state_tile.cuh"
#include "cuda/tile/lanes.cuh"

namespace deltarule::detail::gpu {

__device__ __forceinline__ RecordScales scales_of(const float* record) {
  return *reinterpret_cast<const RecordScales*>(record);
}

// Calls visit(cell, column, the row's element at the cell's key).
template <typename Tile, typename Visit>
__device__ __forceinline__ void along_keys(Tile& tile, const float* row, Visit visit) {
#pragma unroll
  for (int quad = 0; quad < Tile::kQuads; ++quad) {
    const Four factors = load_four(row + Tile::first_key(quad));
#pragma unroll
    for (int cell = 0; cell < 16; ++cell) {
      visit(tile.cells[quad][cell / 4][cell % 4], cell % 4, factors.at[cell / 4]);
    }
  }
}

// S^T row for this thread's columns, in every lane that holds them.
template <typename Tile>
__device__ __forceinline__ Four read_state(Tile& tile, const float* row) {
  Four sums = {};
  along_keys(tile, row, [&](float cell, int column, float factor) {
    sums.at[column] = fmaf(cell, factor, sums.at[column]);
  });
#pragma unroll
  for (int distance = 1; distance < Tile::kKeyLanes; distance *= 2) {
#pragma unroll
    for (float& sum : sums.at) {
      sum += __shfl_xor_sync(kFullWarp, sum, distance * Tile::kKeyLaneStep);
    }
  }
  return sums;
}

template <typename Tile>
__device__ __forceinline__ void decay_state(Tile& tile, const float* record,
                                            const RecordLayout& layout, float decay) {
  if (decay == kDecayPerChannel) {
    along_keys(tile, record + layout.decay,
               [](float& cell, int, float factor) { cell = __fmul_rn(cell, factor); });
  } else {
    tile.for_each_cell([&](float& cell, int) { cell = __fmul_rn(cell, decay); });
  }
}

template <typename Tile>
__device__ __forceinline__ void write_state(Tile& tile, const float* record, const Four& update) {
  along_keys(tile, record + RecordLayout::kKey, [&](float& cell, int column, float key) {
    cell = fmaf(key, update.at[column], cell);
  });
}

template <typename Tile>
__device__ __forceinline__ void clamp_state(Tile& tile, float limit) {
  float largest = 0.0F;
  tile.for_each_cell([&](const float& cell, int) { largest = fmaxf(largest, fabsf(cell)); });
  if (largest > limit) {
    tile.for_each_cell(
        [&](float& cell, int) { cell = fabsf(cell) > limit ? copysignf(limit, cell) : cell; });
  }
}

// The first four key lanes take a column each.
template <typename Tile>
__device__ __forceinline__ float column_of_lane(const Four& columns) {
  float chosen = columns.at[0];
#pragma unroll
  for (int index = 1; index < 4; ++index) {
    chosen = Tile::key_lane() == index ? columns.at[index] : chosen;
  }
  return chosen;
}

struct TokenResult {
  Four update;   // what replay_token() needs in the record's value row
  float output;  // of column `column + key_lane()`, where key_lane() < 4
};

// `column` is the thread's first in the record's value row.
template <typename Tile>
__device__ __forceinline__ TokenResult run_token(Tile& tile, const float* record,
                                                 const RecordLayout& layout, int column) {
  const RecordScales scales = scales_of(record);
  TokenResult result = {load_four(record + layout.value + column), 0.0F};
  decay_state(tile, record, layout, scales.decay);
  const Four stored = read_state(tile, record + layout.erase);
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    float& update = result.update.at[index];
    update = scales.key * fmaf(-scales.erase, stored.at[index], update);
  }
  write_state(tile, record, result.update);
  result.output = scales.query * column_of_lane<Tile>(read_state(tile, record + layout.query));
  return result;
}

// Changes the state exactly as run_token() did.
template <typename Tile>
__device__ __forceinline__ void replay_token(Tile& tile, const float* record,
                                             const RecordLayout& layout, int column) {
  decay_state(tile, record, layout, scales_of(record).decay);
  write_state(tile, record, load_four(record + layout.value + column));
}

// Where a thread's TokenResult::output goes, token after token.
template <typename Tile>
class OutputCursor {
 public:
  __device__ __forceinline__ OutputCursor(const Problem& problem, const TokenPlace& first,
                                          int column)
      : index_(first.batch * problem.out.batch_stride + first.row * problem.out.token_stride +
               first.head.value * problem.out.head_stride + column + Tile::key_lane()),
        active_(Tile::key_lane() < 4 && column + Tile::key_lane() < problem.value_dim) {}

  __device__ __forceinline__ void write(const Problem& problem, float output) {
    if (active_) {
      store_element(problem.out.data, problem.out.dtype, index_, output);
    }
    index_ += problem.out.token_stride;
  }

 private:
  int64_t index_;
  bool active_;
};

}  // namespace deltarule::detail::gpu
