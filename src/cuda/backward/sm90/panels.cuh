// What Hopper's backward kernels share: a chunk's tiles in shared memory, and their barriers.
#pragma once

#include "cuda/backward/common/work.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace deltarule::detail::gpu::backward::sm90 {

inline constexpr int kPanelBytes = Panels<kChunk>::kPanelBytes;
inline constexpr int kTileBlocks = kTileChannels / kBlock;
inline constexpr int kTileBytes = kChunk * kTileChannels * 2;
inline constexpr int kTileStateBytes = kTileChannels * kTileChannels * 2;

// Two warpgroups compute, and a third gives them its registers and moves the data.
inline constexpr int kBlockThreads = 3 * kGroupThreads;
inline constexpr int kLaunchRegisters = 168;

// A block of such a tile, as a Factor's place.
struct PanelPlace {
  static constexpr int kPlanes = 1;

  Panels<kChunk> tile;
  int row, column;  // in blocks

  template <bool kAcross, bool kFlipped>
  __device__ __forceinline__ void load(int /*plane*/, uint32_t (&quarters)[4]) const {
    ptx::load_matrices<kFlipped>(quarters, tile.block_address<kAcross>(row, column, lane_index()));
  }
  template <bool kTransposed = false>
  __device__ __forceinline__ void store(const Left<1>& operand) const {
    ptx::store_matrices<kTransposed>(tile.block_address<kTransposed>(row, column, lane_index()),
                                     operand.quarters[0]);
  }
};

// A chunk's rows of kTileChannels channels.
struct ChunkTile : Panels<kChunk> {
  [[nodiscard]] __device__ __forceinline__ Factor<PanelPlace> block(int row, int column) const {
    return {{*this, row, column}};
  }
};

// A warp's rows of a matrix with a column for each token, or for each channel.
using TokenSums = Accumulator<kChunk>;
using ChannelSums = Accumulator<kTileChannels>;

// pairs = rows columns^T, over the channels.
__device__ __forceinline__ void issue_pairs(TokenSums& pairs, const ChunkTile& rows,
                                            const ChunkTile& columns) {
  ptx::wgmma_fence();
  issue_gemm_nt<Bf16, kTileChannels>(pairs, rows, columns);
}

template <typename... Results>
__device__ __forceinline__ void finish_products(Results&... results) {
  ptx::wgmma_commit();
  await_products(results...);
}

// One number for each of a lane's two rows.
struct PerRow {
  float at[2] = {};

  __device__ __forceinline__ float& of(int element) { return at[element / 2 % 2]; }
  [[nodiscard]] __device__ __forceinline__ PerRow summed() const {
    return {{quad_sum(at[0]), quad_sum(at[1])}};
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
__device__ __forceinline__ PerRow diagonal_of(TokenSums& sums, int row) {
  PerRow entries;
#pragma unroll
  for (int index = 0; index < 2 * kChunkBlocks; ++index) {
    const bool here = index / 2 * kBlock + own_column(index % 2) == row * kBlock + own_row(0);
    entries.at[0] = here ? sums.block(index / 2)[index % 2] : entries.at[0];
    entries.at[1] = here ? sums.block(index / 2)[index % 2 + 6] : entries.at[1];
  }
  return entries;
}

// Beside bf16 inputs, a gate has one of two types.
__device__ __forceinline__ void store_gate_gradient(const TokenView& view, int64_t offset,
                                                    float value) {
  store_element(view.data, view.dtype == DELTARULE_F32 ? DELTARULE_F32 : DELTARULE_BF16, offset,
                value);
}

// Where a panel of a chunk lies in a RowMap.
struct RowBox {
  int4 at;
  int single_rows;  // how many there are, if they must move one by one; otherwise -1
};

// Rows past a chunk's end read as zero and are not written. A dense batch's axes are channel,
// token, head and batch. A packed one's are channel, place in a window of kChunk tokens, head and
// the window's first token: a short chunk starts late in the window, and so runs off its end.
//
// No window may start before the tensor, so a chunk that ends in its first rows moves row by row.
struct RowMap {
  CUtensorMap chunks;
  CUtensorMap rows;  // of a packed batch: the dense axes, with boxes of one row

  Status describe(const Problem& problem, const Rows& tensor, int heads);

  static __device__ __forceinline__ RowBox box(const Work& work, const Chunk& chunk, int head,
                                               int column) {
    if (!work.problem.cu_seqlens.present()) {
      return {make_int4(column, chunk.first_row, head, chunk.batch), -1};
    }
    const int window = chunk.first_row + chunk.rows - kChunk;
    return window >= 0 ? RowBox{make_int4(column, kChunk - chunk.rows, head, window), -1}
                       : RowBox{make_int4(column, chunk.first_row, head, 0), chunk.rows};
  }

  // Calls copy(map, coordinates, address) for each box of the panel at `address`.
  template <typename Copy>
  __device__ __forceinline__ void for_boxes(RowBox box, uint32_t address, const Copy& copy) const {
    if (box.single_rows < 0) [[likely]] {
      copy(chunks, box.at, address);
      return;
    }
#pragma unroll 1
    for (int row = 0; row < kChunk; ++row, ++box.at.y) {
      box.at.w = row < box.single_rows ? 0 : 1;  // there is no second batch
      copy(rows, box.at, address + row * kPanelRowBytes);
    }
  }

  __device__ __forceinline__ void load(const ChunkTile& tile, int panels, RowBox box,
                                       ptx::Mbarrier& barrier) const {
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel, box.at.x += kPanelColumns) {
      for_boxes(box, tile.address(panel), [&](const CUtensorMap& map, int4 at, uint32_t address) {
        ptx::load_box(address, map, at, barrier);
      });
    }
  }
  __device__ __forceinline__ void store(const ChunkTile& tile, int panels, RowBox box) const {
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel, box.at.x += kPanelColumns) {
      for_boxes(box, tile.address(panel), [](const CUtensorMap& map, int4 at, uint32_t address) {
        ptx::store_box(map, at, address);
      });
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
