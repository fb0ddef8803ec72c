// A warp's share of one state, in registers: every key of a few value columns. The columns of a
// state are independent, so the recurrence needs no exchange between warps.
#pragma once

#include <cstdint>

#include "core/views.hpp"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu {

// A thread holds kQuads groups of four keys by four columns, whose rows or columns are 16-byte
// accesses in either layout. It holds the same keys in both, so both give the same bits.
template <int kPaddedKeys, deltarule_state_layout kLayout>
struct StateTile {
  static constexpr int kKeys = kPaddedKeys;
  static constexpr int kQuads = 4;
  static constexpr int kCells = kQuads * 16;
  static constexpr int kKeyLanes = kKeys / (4 * kQuads);
  static constexpr int kValueLanes = 32 / kKeyLanes;
  static constexpr int kColumns = 4 * kValueLanes;
  static constexpr bool kKeyMajor = kLayout == DELTARULE_STATE_KV;
  // Neighbouring lanes go along the contiguous axis.
  static constexpr int kKeyLaneStep = kKeyMajor ? kValueLanes : 1;
  static constexpr int kValueLaneStep = kKeyMajor ? 1 : kKeyLanes;

  float cells[kQuads][4][4];  // [quad][key][column]

  static __device__ __forceinline__ int key_lane() {
    return static_cast<int>(threadIdx.x / kKeyLaneStep % kKeyLanes);
  }
  static __device__ __forceinline__ int first_key(int quad) {
    return 4 * (quad * kKeyLanes + key_lane());
  }
  // This thread's first column, counted from the block's.
  static __device__ __forceinline__ int column_in_block() {
    return static_cast<int>(threadIdx.x / 32 * kColumns +
                            threadIdx.x / kValueLaneStep % kValueLanes * 4);
  }

  // Element `index` of the quad's `vector`th run of four in memory.
  __device__ __forceinline__ float& in_memory_order(int quad, int vector, int index) {
    return kKeyMajor ? cells[quad][vector][index] : cells[quad][index][vector];
  }

  __device__ __forceinline__ float4 run(int quad, int vector) {
    return make_float4(in_memory_order(quad, vector, 0), in_memory_order(quad, vector, 1),
                       in_memory_order(quad, vector, 2), in_memory_order(quad, vector, 3));
  }
  __device__ __forceinline__ void set_run(int quad, int vector, float4 values) {
    in_memory_order(quad, vector, 0) = values.x;
    in_memory_order(quad, vector, 1) = values.y;
    in_memory_order(quad, vector, 2) = values.z;
    in_memory_order(quad, vector, 3) = values.w;
  }

  // Calls visit(cell, its ordinal).
  template <typename Visit>
  __device__ __forceinline__ void for_each_cell(Visit visit) {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      visit(cells[cell / 16][cell / 4 % 4][cell % 4], cell);
    }
  }
};

// A shelf is kCells floats of shared memory for each thread of the block.
template <typename Tile>
__device__ __forceinline__ void park_tile(Tile& tile, float* shelf) {
  float4* own = reinterpret_cast<float4*>(shelf) + threadIdx.x;
#pragma unroll
  for (int run = 0; run < 4 * Tile::kQuads; ++run) {
    own[run * blockDim.x] = tile.run(run / 4, run % 4);
  }
}

template <typename Tile>
__device__ __forceinline__ void unpark_tile(Tile& tile, const float* shelf) {
  const float4* own = reinterpret_cast<const float4*>(shelf) + threadIdx.x;
#pragma unroll
  for (int run = 0; run < 4 * Tile::kQuads; ++run) {
    tile.set_run(run / 4, run % 4, own[run * blockDim.x]);
  }
}

// The part of a state that one thread holds.
struct TileWindow {
  int key_dim;
  int value_dim;
  int column;
};

// One head's state in memory.
struct StateMatrix {
  void* data;
  int64_t row_stride;
  int dtype;
  bool vectorised;  // runs of four are aligned, and their offsets fit 32 bits
};

template <typename Tile>
__device__ __forceinline__ StateMatrix state_matrix(const StateView& view, int64_t offset,
                                                    const TileWindow& window) {
  const int shift = view.dtype == DELTARULE_F32 ? 2 : 1;
  StateMatrix matrix;
  matrix.data = static_cast<char*>(view.data) + (offset << shift);
  matrix.row_stride = Tile::kKeyMajor ? view.key_stride : view.value_stride;
  matrix.dtype = view.dtype;
  const int row_length = Tile::kKeyMajor ? window.value_dim : window.key_dim;
  const auto first = static_cast<int64_t>(reinterpret_cast<uintptr_t>(matrix.data) >> shift);
  matrix.vectorised = ((first | matrix.row_stride | row_length) & 3) == 0 &&
                      static_cast<uint64_t>(matrix.row_stride) < (1U << 22U);
  return matrix;
}

// Calls visit(quad, vector, address) for each of the thread's runs of four that lies in the state.
template <typename Tile, typename Vector, typename Visit>
__device__ __forceinline__ void for_each_vector(const StateMatrix& matrix, const TileWindow& window,
                                                Visit visit) {
  const int row_stride = static_cast<int>(matrix.row_stride) >> 2;
  const int key = Tile::first_key(0);
  Vector* first =
      static_cast<Vector*>(matrix.data) + (Tile::kKeyMajor ? key * row_stride + window.column / 4
                                                           : window.column * row_stride + key / 4);
#pragma unroll
  for (int outer = 0; outer < 4; ++outer) {
#pragma unroll
    for (int inner = 0; inner < 4; ++inner) {
      const int quad = Tile::kKeyMajor ? outer : inner;
      const int vector = Tile::kKeyMajor ? inner : outer;
      const int keys_on = 4 * quad * Tile::kKeyLanes + (Tile::kKeyMajor ? vector : 0);
      const int columns_on = Tile::kKeyMajor ? 0 : vector;
      if (key + keys_on < window.key_dim && window.column + columns_on < window.value_dim) {
        visit(quad, vector,
              first +
                  (Tile::kKeyMajor ? keys_on * row_stride : columns_on * row_stride + keys_on / 4));
      }
    }
  }
}

// Calls visit(cell ordinal, offset) for each of the thread's cells that lies in the state. A rolled
// loop over local memory keeps the code for odd sizes and alignments small.
template <typename Tile, typename Visit>
__device__ __forceinline__ void for_each_element(const StateMatrix& matrix,
                                                 const TileWindow& window, Visit visit) {
#pragma unroll 1
  for (int cell = 0; cell < Tile::kCells; ++cell) {
    const int key = Tile::first_key(cell / 16) + cell / 4 % 4;
    const int column = window.column + cell % 4;
    if (key < window.key_dim && column < window.value_dim) {
      visit(cell,
            Tile::kKeyMajor ? key * matrix.row_stride + column : column * matrix.row_stride + key);
    }
  }
}

// A negative slot gives zeros.
template <typename Tile>
__device__ __forceinline__ void load_tile(Tile& tile, const StateView& view, int64_t slot, int head,
                                          const TileWindow& window) {
  tile.for_each_cell([](float& cell, int) { cell = 0.0F; });
  if (slot < 0) {
    return;
  }
  const StateMatrix matrix = state_matrix<Tile>(view, view.offset(slot, head), window);
  if (!matrix.vectorised) {
    float loaded[Tile::kCells] = {};
    for_each_element<Tile>(matrix, window, [&](int cell, int64_t offset) {
      loaded[cell] = load_element(matrix.data, matrix.dtype, offset);
    });
    tile.for_each_cell([&](float& cell, int ordinal) { cell = loaded[ordinal]; });
  } else if (matrix.dtype == DELTARULE_F32) {
    for_each_vector<Tile, float4>(matrix, window, [&](int quad, int vector, const float4* source) {
      tile.set_run(quad, vector, __ldcg(source));
    });
  } else {
    uint2 pairs[4 * Tile::kQuads] = {};
    for_each_vector<Tile, uint2>(matrix, window, [&](int quad, int vector, const uint2* source) {
      pairs[4 * quad + vector] = __ldcg(source);
    });
#pragma unroll
    for (int run = 0; run < 4 * Tile::kQuads; ++run) {
      const float2 low = unpack<Bf16>(pairs[run].x);
      const float2 high = unpack<Bf16>(pairs[run].y);
      tile.set_run(run / 4, run % 4, make_float4(low.x, low.y, high.x, high.y));
    }
  }
}

// Starts the `part`th of `parts` of a dense state on its way to L2, from one thread.
__device__ __forceinline__ void prefetch_state(const StateView& view, int64_t slot, int head,
                                               int key_dim, int value_dim, int part, int parts) {
  const int shift = view.dtype == DELTARULE_F32 ? 2 : 1;
  const char* data = static_cast<const char*>(view.data) + (view.offset(slot, head) << shift);
  const bool dense = view.key_stride == value_dim || view.value_stride == key_dim;
  const unsigned bytes = static_cast<unsigned>((key_dim * value_dim) << shift) / parts / 16 * 16;
  if (dense && bytes > 0 && reinterpret_cast<uintptr_t>(data) % 16 == 0) {
    ptx::prefetch_range(data + part * bytes, bytes);
  }
}

template <typename Tile>
__device__ __forceinline__ void store_tile(Tile& tile, const StateView& view, int64_t offset,
                                           const TileWindow& window) {
  const StateMatrix matrix = state_matrix<Tile>(view, offset, window);
  if (!matrix.vectorised) {
    float stored[Tile::kCells];
    tile.for_each_cell([&](const float& cell, int ordinal) { stored[ordinal] = cell; });
    for_each_element<Tile>(matrix, window, [&](int cell, int64_t element) {
      store_element(matrix.data, matrix.dtype, element, stored[cell]);
    });
  } else if (matrix.dtype == DELTARULE_F32) {
    for_each_vector<Tile, float4>(matrix, window, [&](int quad, int vector, float4* destination) {
      __stcg(destination, tile.run(quad, vector));
    });
  } else {
    for_each_vector<Tile, uint2>(matrix, window, [&](int quad, int vector, uint2* destination) {
      const float4 run = tile.run(quad, vector);
      __stcg(destination, make_uint2(pack<Bf16>(run.x, run.y), pack<Bf16>(run.z, run.w)));
    });
  }
}

// Calls visit(a null pointer to the tile type for this problem).
template <deltarule_state_layout kLayout, typename Visit>
auto with_tile_for_keys(int padded, Visit visit) {
  switch (padded) {
    case 64:
      return visit(static_cast<StateTile<64, kLayout>*>(nullptr));
    case 256:
      return visit(static_cast<StateTile<256, kLayout>*>(nullptr));
    case 512:
      return visit(static_cast<StateTile<512, kLayout>*>(nullptr));
    default:
      return visit(static_cast<StateTile<128, kLayout>*>(nullptr));
  }
}

template <typename Visit>
auto with_tile(int padded, deltarule_state_layout layout, Visit visit) {
  return layout == DELTARULE_STATE_KV ? with_tile_for_keys<DELTARULE_STATE_KV>(padded, visit)
                                      : with_tile_for_keys<DELTARULE_STATE_VK>(padded, visit);
}

}  // namespace deltarule::detail::gpu
