// Tiles as TMA lays them out, and their products by a warpgroup.
#pragma once

#include <utility>

#include "cuda/backward/common/work.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace deltarule::detail::gpu::backward::sm90 {

inline constexpr int kGroupThreads = 128;
inline constexpr int kPanelColumns = 64;
inline constexpr int kPanelRowBytes = 2 * kPanelColumns;
inline constexpr int kPanelBytes = kChunk * kPanelRowBytes;
inline constexpr int kTileBlocks = kTileChannels / kBlock;
inline constexpr int kTileBytes = kChunk * kTileChannels * 2;
inline constexpr int kTileStateBytes = kTileChannels * kTileChannels * 2;

// Two warpgroups compute, and a third gives them its registers and moves the data.
inline constexpr int kBlockThreads = 3 * kGroupThreads;
inline constexpr int kLaunchRegisters = 168;

struct PanelPlace {
  static constexpr int kPlanes = 1;

  uint32_t rows;  // the address of the block's first row in its panel
  int column;     // in blocks

  template <bool kAcross>
  [[nodiscard]] __device__ __forceinline__ uint32_t lane_address() const {
    const int first = lane_index() / 8 % 2;
    const int second = lane_index() / 16;
    const int row = lane_index() % 8 + 8 * (kAcross ? second : first);
    const int piece = (kAcross ? first : second) ^ lane_index() % 8;
    return rows + ((row * kPanelRowBytes + piece * 16) ^ column * 32);
  }
  template <bool kAcross, bool kFlipped>
  __device__ __forceinline__ void load(int /*plane*/, uint32_t (&quarters)[4]) const {
    ptx::load_matrices<kFlipped>(quarters, lane_address<kAcross>());
  }
  template <bool kTransposed = false>
  __device__ __forceinline__ void store(const Left<1>& operand) const {
    ptx::store_matrices<kTransposed>(lane_address<kTransposed>(), operand.quarters[0]);
  }
};

// A chunk's rows, in panels of 64 columns. Row r keeps its piece p at position p ^ (r % 8).
struct Panels {
  uint32_t address;

  [[nodiscard]] __device__ __forceinline__ Factor<PanelPlace> block(int row, int column) const {
    return {{address + (column >> 2) * kPanelBytes + row * kBlock * kPanelRowBytes, column & 3}};
  }
  // Sixteen columns, or sixteen rows, as the depth of a product.
  [[nodiscard]] __device__ __forceinline__ ptx::Operand columns(int block) const {
    return ptx::Operand::at(address).advanced(block / 4 * kPanelBytes + block % 4 * 32);
  }
  [[nodiscard]] __device__ __forceinline__ ptx::Operand rows(int block) const {
    return ptx::Operand::at(address).advanced(block * kBlock * kPanelRowBytes);
  }
};

// A warp's row of a warpgroup's accumulators. Unlike a Block, it does not start at zero.
template <int kCount>
struct Sums {
  float at[8 * kCount];

  __device__ __forceinline__ Block& operator[](int block) { return blocks()[block]; }
  __device__ __forceinline__ auto& blocks() { return reinterpret_cast<Block(&)[kCount]>(at); }
  __device__ __forceinline__ void pin() { pin(std::make_index_sequence<8 * kCount>{}); }

 private:
  // Not a loop, which nvcc 13.0 sometimes leaves rolled, with the sums in local memory.
  template <size_t... kIndices>
  __device__ __forceinline__ void pin(std::index_sequence<kIndices...> /*all*/) {
    (ptx::pin(at[kIndices]), ...);
  }
};

template <int kCount>
__device__ __forceinline__ void pin(Left<1> (&operands)[kCount]) {
  ptx::pin(reinterpret_cast<uint32_t(&)[kCount][4]>(operands));
}

// Starts sums += left right, over a chunk's tokens.
__device__ __forceinline__ void add_rows(Sums<kTileBlocks>& sums,
                                         const Left<1> (&left)[kChunkBlocks], const Panels& right) {
#pragma unroll
  for (int block = 0; block < kChunkBlocks; ++block) {
    ptx::wgmma_64x128<Bf16>(sums.at, left[block].quarters[0], right.rows(block));
  }
}

// Starts sums = rows columns^T.
__device__ __forceinline__ void start_pairs(Sums<kChunkBlocks>& sums, const Panels& rows,
                                            const Panels& columns) {
  ptx::wgmma_fence();
#pragma unroll
  for (int block = 0; block < kTileBlocks; ++block) {
    ptx::wgmma_64x64<Bf16>(sums.at, rows.columns(block), columns.columns(block), block > 0);
  }
}

template <typename... Results>
__device__ __forceinline__ void finish_products(Results&... results) {
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  (results.pin(), ...);
}

// One number for each of a lane's two rows.
struct PerRow {
  float at[2] = {};

  __device__ __forceinline__ float& of(int element) { return at[element / 2 % 2]; }
  [[nodiscard]] __device__ __forceinline__ PerRow summed() const {
    return {{sum_lanes<1, 2>(at[0]), sum_lanes<1, 2>(at[1])}};
  }
};

// A bit for each of a lane's pairs in block row `row` of a chunk: set if the column's token comes
// before the row's plus `slack`.
__device__ __forceinline__ uint32_t later_pairs(int row, int slack) {
  uint32_t diagonal = 0;
#pragma unroll
  for (int element = 0; element < 8; ++element) {
    diagonal |= own_column(element) < own_row(element) + slack ? 1U << element : 0U;
  }
  return diagonal << 8 * row | ((1U << 8 * row) - 1);
}

// Zero in all but one lane of each row.
__device__ __forceinline__ PerRow diagonal_of(Sums<kChunkBlocks>& sums, int row) {
  PerRow entries;
#pragma unroll
  for (int index = 0; index < 2 * kChunkBlocks; ++index) {
    const bool here = index / 2 * kBlock + own_column(index % 2) == row * kBlock + own_row(0);
    entries.at[0] = here ? sums[index / 2][index % 2] : entries.at[0];
    entries.at[1] = here ? sums[index / 2][index % 2 + 6] : entries.at[1];
  }
  return entries;
}

// Beside bf16 inputs, a gate has one of two types.
__device__ __forceinline__ void store_gate_gradient(const TokenView& view, int64_t offset,
                                                    float value) {
  store_element(view.data, view.dtype == DELTARULE_F32 ? DELTARULE_F32 : DELTARULE_BF16, offset,
                value);
}

// Rows past a chunk's end read as zero and are not written. A dense batch's axes are channel,
// token, head and batch. A packed one's are channel, place in a window of tokens, head and the
// token after that window: a short chunk starts late in the window, and so runs off its end.
//
// The windows start before the tensor, but a map's own address must be valid memory. So a fifth
// axis takes the window's length off again, by a stride that wraps round 2^64.
struct RowMap {
  static constexpr int kWindow = 1 << 30;

  CUtensorMap map;

  Status describe(const Problem& problem, const Rows& rows, int heads);

  static __device__ __forceinline__ ptx::DeepBox box(const Work& work, const Chunk& chunk, int head,
                                                     int column) {
    if (work.problem.cu_seqlens.present()) {
      return {make_int4(column, kWindow - chunk.rows, head, chunk.first_row + chunk.rows), kWindow};
    }
    return {make_int4(column, chunk.first_row, head, chunk.batch), 0};
  }

  __device__ __forceinline__ void load(const Panels& tile, int panels, ptx::DeepBox box,
                                       ptx::Mbarrier& barrier) const {
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel, box.at.x += kPanelColumns) {
      ptx::load_box(tile.address + panel * kPanelBytes, map, box, barrier);
    }
  }
  __device__ __forceinline__ void store(const Panels& tile, int panels, ptx::DeepBox box) const {
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel, box.at.x += kPanelColumns) {
      ptx::store_box(map, box, tile.address + panel * kPanelBytes);
    }
  }
};

// A buffer that TMA or some threads fill and its readers then give back, phase after phase.
struct FullEmpty {
  ptx::Mbarrier full;
  ptx::Mbarrier empty;

  __device__ __forceinline__ void init(int readers, int writers = 1) {
    full.init(writers);
    empty.init(readers);
  }

  __device__ __forceinline__ void wait_empty(uint32_t phase) {
    if (phase > 0) {
      empty.wait(phase - 1);
    }
  }

  template <typename Copies>
  __device__ __forceinline__ void fill(uint32_t bytes, const Copies& copies) {
    full.expect_bytes(bytes);
    copies();
    full.arrive();
  }
};

}  // namespace deltarule::detail::gpu::backward::sm90
