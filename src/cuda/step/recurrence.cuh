// The recurrence on a StateTile, from records in shared memory.
#pragma once

#include "core/record.hpp"
#include "cuda/step/state_tile.cuh"

namespace deltarule::detail::gpu {

struct alignas(16) Four {
  float at[4];
};

__device__ __forceinline__ Four load_four(const float* source) {
  return *reinterpret_cast<const Four*>(source);
}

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
  const Four outputs = read_state(tile, record + layout.query);
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    result.output = Tile::key_lane() == index ? outputs.at[index] : result.output;
  }
  result.output *= scales.query;
  return result;
}

// Changes the state exactly as run_token() did.
template <typename Tile>
__device__ __forceinline__ void replay_token(Tile& tile, const float* record,
                                             const RecordLayout& layout, int column) {
  decay_state(tile, record, layout, scales_of(record).decay);
  write_state(tile, record, load_four(record + layout.value + column));
}

}  // namespace deltarule::detail::gpu
