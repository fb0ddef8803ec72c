// A warp's share of one state, in registers: every key of a few value columns. The columns of a
// state are independent, so the recurrence needs no exchange between warps.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"
#include "cuda/tile/row.cuh"
#include "cuda/tile/state_format.cuh"
#include "plan/decode.hpp"

namespace deltarule::detail::gpu {

// kThreads share a tile. Each holds kQuads groups of four keys by four columns, whose rows or
// columns are 16-byte accesses in either layout. It holds the same keys with any access, so all
// give the same bits.
template <int kPaddedKeys, int kQuadCount, TileAccess kAccess, int kThreads = 32>
struct StateTile {
  static constexpr int kKeys = kPaddedKeys;
  static constexpr int kQuads = kQuadCount;
  static constexpr int kRuns = 4 * kQuads;
  static constexpr int kCells = 4 * kRuns;
  static constexpr int kKeyLanes = kKeys / (4 * kQuads);
  static constexpr int kValueLanes = kThreads / kKeyLanes;
  static constexpr int kColumns = 4 * kValueLanes;
  static constexpr int kMostThreads = 32 * TileShape{kKeys, kQuads, kAccess}.most_warps();
  static constexpr bool kVectorised = kAccess != TileAccess::kElements;
  static constexpr bool kKeyRows = kAccess != TileAccess::kValueRows;
  // Neighbouring lanes go along the rows.
  static constexpr int kKeyLaneStep = kKeyRows ? kValueLanes : 1;
  static constexpr int kValueLaneStep = kKeyRows ? 1 : kKeyLanes;

  float cells[kQuads][4][4];  // [quad][key][column]

  static __device__ __forceinline__ int key_lane() {
    return static_cast<int>(threadIdx.x / kKeyLaneStep % kKeyLanes);
  }
  static __device__ __forceinline__ int first_key(int quad) {
    return 4 * (quad * kKeyLanes + key_lane());
  }
  // This thread's first column, counted from the block's.
  static __device__ __forceinline__ int column_in_block() {
    return static_cast<int>(threadIdx.x / kThreads * kColumns +
                            threadIdx.x / kValueLaneStep % kValueLanes * 4);
  }

  // A run is four cells that lie together in memory.
  __device__ __forceinline__ float& in_run(int run, int index) {
    return kKeyRows ? cells[run / 4][run % 4][index] : cells[run / 4][index][run % 4];
  }
  __device__ __forceinline__ float4 run(int run) {
    return make_float4(in_run(run, 0), in_run(run, 1), in_run(run, 2), in_run(run, 3));
  }
  __device__ __forceinline__ void set_run(int run, float4 values) {
    in_run(run, 0) = values.x;
    in_run(run, 1) = values.y;
    in_run(run, 2) = values.z;
    in_run(run, 3) = values.w;
  }

  // Calls visit(cell, its ordinal).
  template <typename Visit>
  __device__ __forceinline__ void for_each_cell(Visit visit) {
#pragma unroll
    for (int cell = 0; cell < kCells; ++cell) {
      visit(cells[cell / 16][cell / 4 % 4][cell % 4], cell);
    }
  }
  __device__ __forceinline__ void clear() {
    for_each_cell([](float& cell, int) { cell = 0.0F; });
  }
};

// One thread's columns, from `column` on, of the state at `offset` in a pool.
struct TilePlace {
  const StateView& pool;
  int64_t offset;
  int column;
};

// A TilePlace worked out, so that nothing is left to do when its turn comes.
template <typename Tile>
struct TileAddress {
  char* first;  // the thread's first cell
  int64_t key_bytes;
  int64_t column_bytes;
  const StateView* pool;
  int dtype;
  int keys;  // of the state, from the thread's first on; none if it has no column there
  int columns;

  __device__ __forceinline__ TileAddress(const Problem& problem, const TilePlace& place,
                                         bool exists = true)
      : pool(&place.pool), dtype(pool->dtype), columns(problem.value_dim - place.column) {
    const int shift = dtype == DELTARULE_F32 ? 2 : 1;
    const int key = Tile::first_key(0);
    key_bytes = (Tile::kKeyRows ? pool->key_stride : 1) << shift;
    column_bytes = (Tile::kKeyRows && Tile::kVectorised ? 1 : pool->value_stride) << shift;
    first = static_cast<char*>(pool->data) + (place.offset << shift) + key * key_bytes +
            place.column * column_bytes;
    keys = exists && columns > 0 ? problem.key_dim - key : 0;
  }

  [[nodiscard]] __device__ __forceinline__ bool has_every_run() const {
    return keys > 4 * (Tile::kQuads - 1) * Tile::kKeyLanes;
  }

  // Calls visit(run, address) for each of the thread's runs that lies in the state.
  template <typename Vector, typename Visit>
  __device__ __forceinline__ void for_each_run(Visit visit) const {
    char* row = first;
#pragma unroll
    for (int step = 0; step < Tile::kRuns; ++step) {
      const int quad = Tile::kKeyRows ? step / 4 : step % Tile::kQuads;
      if (4 * quad * Tile::kKeyLanes < keys) {
        visit(Tile::kKeyRows ? step : 4 * quad + step / Tile::kQuads,
              reinterpret_cast<Vector*>(row) + (Tile::kKeyRows ? 0 : quad * Tile::kKeyLanes));
      }
      if constexpr (Tile::kKeyRows) {
        row += (step % 4 == 3 ? 4 * Tile::kKeyLanes - 3 : 1) * key_bytes;
      } else if (quad == Tile::kQuads - 1) {
        row += column_bytes;
      }
    }
  }

  // Calls visit(cell ordinal, address) for each of the thread's cells that lies in the state. A
  // rolled loop over local memory keeps the code for odd sizes and alignments small.
  template <typename Visit>
  __device__ __forceinline__ void for_each_element(Visit visit) const {
#pragma unroll 4
    for (int cell = 0; cell < Tile::kCells; ++cell) {
      const int key = cell / 16 * 4 * Tile::kKeyLanes + cell / 4 % 4;
      if (key < keys && cell % 4 < columns) {
        visit(cell, first + key * key_bytes + cell % 4 * column_bytes);
      }
    }
  }
};

__device__ __forceinline__ TilePlace starting_place(const Problem& problem,
                                                    const Sequence& sequence, int64_t index,
                                                    int head, int column) {
  const StateView& pool = starting_pool(problem);
  const int64_t shift = sequence.read_slot < 0 ? 0 : start_shift(problem, index);
  return {pool, pool.offset(sequence.read_slot, head) + shift, column};
}

// Issues the loads without waiting for them. finish_load() must follow.
template <typename Tile>
__device__ __forceinline__ void begin_load(Tile& tile, const TileAddress<Tile>& address) {
  const bool is_f32 = address.dtype == DELTARULE_F32;
  const auto load_run = [&](int run, const float4* source) { tile.set_run(run, __ldcg(source)); };
  if constexpr (!Tile::kVectorised) {
    float loaded[Tile::kCells] = {};
    address.for_each_element([&](int cell, const char* source) {
      loaded[cell] = RawScalar({source, address.dtype}).value();
    });
    tile.for_each_cell([&](float& cell, int ordinal) { cell = loaded[ordinal]; });
  } else if (Tile::kKeyRows && __builtin_expect(is_f32 && address.has_every_run(), 1)) {
    // Without the clearing, which the compiler puts between the loads and makes wait for them.
    address.template for_each_run<float4>(load_run);
  } else if (__builtin_expect(is_f32, 1)) {
    tile.clear();
    address.template for_each_run<float4>(load_run);
  } else {
    tile.clear();
    address.template for_each_run<float2>([&](int run, const float2* source) {
      const float2 pairs = __ldcg(source);
      tile.in_run(run, 0) = pairs.x;
      tile.in_run(run, 1) = pairs.y;
    });
  }
}

// Widens the 16-bit pairs that begin_load() left packed.
template <typename Tile>
__device__ __forceinline__ void finish_load(Tile& tile, int dtype) {
  if constexpr (Tile::kVectorised) {
    if (__builtin_expect(element_bytes(dtype) == 2, 0)) {
#pragma unroll
      for (int run = 0; run < Tile::kRuns; ++run) {
        const float2 low = unpack_state(__float_as_uint(tile.in_run(run, 0)), dtype);
        const float2 high = unpack_state(__float_as_uint(tile.in_run(run, 1)), dtype);
        tile.set_run(run, make_float4(low.x, low.y, high.x, high.y));
      }
    }
  }
}

// kStreaming marks the lines as the first to leave L2.
template <bool kStreaming = false, typename Tile>
__device__ __forceinline__ void store_tile(Tile& tile, const TileAddress<Tile>& address) {
  const auto store = [](auto* destination, auto cells) {
    kStreaming ? __stcs(destination, cells) : __stcg(destination, cells);
  };
  if constexpr (!Tile::kVectorised) {
    const StateFormat format(*address.pool);
    float stored[Tile::kCells];
    tile.for_each_cell([&](const float& cell, int ordinal) { stored[ordinal] = cell; });
    address.for_each_element([&](int cell, char* destination) {
      store_element(destination, address.dtype, 0, format.rounded(stored[cell]));
    });
  } else if (__builtin_expect(address.dtype == DELTARULE_F32, 1)) {
    address.template for_each_run<float4>(
        [&](int run, float4* destination) { store(destination, tile.run(run)); });
  } else if (const StateFormat format(*address.pool); !format.draws()) {
    address.template for_each_run<uint2>(
        [&](int run, uint2* destination) { store(destination, format.packed(tile.run(run))); });
  } else {
    // A rolled loop over local memory, or this would be most of each kernel's code.
    float4 runs[Tile::kRuns];
#pragma unroll
    for (int run = 0; run < Tile::kRuns; ++run) {
      runs[run] = tile.run(run);
    }
#pragma unroll 1
    for (int run = 0; run < Tile::kRuns; ++run) {
      if (const int key = run / 4 * 4 * Tile::kKeyLanes; key < address.keys) {
        char* cells = address.first + key * address.key_bytes +
                      run % 4 * (Tile::kKeyRows ? address.key_bytes : address.column_bytes);
        store(reinterpret_cast<uint2*>(cells), format.packed(runs[run]));
      }
    }
  }
}

template <bool kStreaming = false, typename Tile>
__device__ __forceinline__ void store_tile(Tile& tile, const Problem& problem,
                                           const TilePlace& place) {
  store_tile<kStreaming>(tile, TileAddress<Tile>(problem, place));
}

template <typename Tile>
__device__ __forceinline__ void store_final_state(Tile& tile, const Problem& problem,
                                                  const Sequence& sequence, int head, int column) {
  store_tile(tile, problem,
             {problem.final_state, problem.final_state.offset(sequence.write_slot, head), column});
}

template <TileAccess kAccess, typename Visit>
auto with_tile_size(const TileShape& shape, Visit visit) {
  const auto sized = [&]<int kKeys, int kQuads = tile_quads(kKeys)>() {
    return visit(static_cast<StateTile<kKeys, kQuads, kAccess>*>(nullptr));
  };
  if constexpr (kAccess == TileAccess::kElements) {
    if (shape.keys > kMostVectorisedKeys) {
      return sized.template operator()<512>();
    }
  }
  if (shape.keys == 64) {
    return sized.template operator()<64>();
  }
  return shape.keys == 128 ? sized.template operator()<128>() : sized.template operator()<256>();
}

// Calls visit(a null pointer to the StateTile of that shape).
template <typename Visit>
auto with_tile(const TileShape& shape, Visit visit) {
  if (shape.access == TileAccess::kElements) {
    return with_tile_size<TileAccess::kElements>(shape, visit);
  }
  return shape.access == TileAccess::kKeyRows
             ? with_tile_size<TileAccess::kKeyRows>(shape, visit)
             : with_tile_size<TileAccess::kValueRows>(shape, visit);
}

}  // namespace deltarule::detail::gpu
