// Moves between the caller's tensors, the workspace, shared memory and registers.
#pragma once

#include "cuda/backward/common/work.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/tile/row.cuh"

namespace deltarule::detail::gpu::backward {

// Eight neighbouring channels of one row.
struct Piece {
  float at[kPiece] = {};
};

template <int kPlanes>
__device__ __forceinline__ Piece load_planes(const void* data, int64_t plane_bytes) {
  uint4 planes[kPlanes];
#pragma unroll
  for (int plane = 0; plane < kPlanes; ++plane) {
    planes[plane] =
        *reinterpret_cast<const uint4*>(static_cast<const std::byte*>(data) + plane * plane_bytes);
  }
  const float2 a = sum_planes<kPlanes>([&](int plane) { return planes[plane].x; });
  const float2 b = sum_planes<kPlanes>([&](int plane) { return planes[plane].y; });
  const float2 c = sum_planes<kPlanes>([&](int plane) { return planes[plane].z; });
  const float2 d = sum_planes<kPlanes>([&](int plane) { return planes[plane].w; });
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <int kPlanes>
__device__ __forceinline__ Piece load_piece(const Tile<kPlanes>& tile, int row, int column) {
  return load_planes<kPlanes>(tile.at(row, column), tile.bytes() / kPlanes);
}

__device__ __forceinline__ void store_planes(void* data, int planes, int64_t plane_bytes,
                                             Piece piece) {
#pragma unroll
  for (int plane = 0; plane < planes; ++plane) {
    *reinterpret_cast<uint4*>(static_cast<std::byte*>(data) + plane * plane_bytes) = {
        take_plane(piece.at[0], piece.at[1]), take_plane(piece.at[2], piece.at[3]),
        take_plane(piece.at[4], piece.at[5]), take_plane(piece.at[6], piece.at[7])};
  }
}

// One chunk of one head of a caller's tensor. Reads past its rows or channels give zero.
struct TokenWindow {
  std::byte* data;
  int64_t token_bytes;
  int dtype, rows, channels;

  __device__ __forceinline__ TokenWindow(const TokenView& view, const Chunk& chunk, int value_head,
                                         int channel_count)
      : data(static_cast<std::byte*>(view.data) +
             view.offset(chunk.batch, chunk.first_row, value_head) * element_bytes(view.dtype)),
        token_bytes(view.token_stride * element_bytes(view.dtype)),
        dtype(view.dtype),
        rows(view.present() ? chunk.rows : 0),
        channels(channel_count) {}

  [[nodiscard]] __device__ __forceinline__ std::byte* at(int row, int channel) const {
    return data + row * token_bytes + channel * (dtype == DELTARULE_F32 ? 4 : 2);
  }
  [[nodiscard]] __device__ __forceinline__ bool holds(int row, int channel) const {
    return row < rows && channel < channels;
  }
  [[nodiscard]] __device__ __forceinline__ bool is_bf16_piece(const std::byte* first,
                                                              int channel) const {
    return dtype == DELTARULE_BF16 && channel + kPiece <= channels &&
           reinterpret_cast<uintptr_t>(first) % 16 == 0;
  }

  [[nodiscard]] __device__ __forceinline__ float load(int row, int channel) const {
    return holds(row, channel) ? load_element(at(row, channel), dtype, 0) : 0.0F;
  }
  // These two take a row's first channel, and do not wait for it.
  [[nodiscard]] __device__ __forceinline__ RawScalar fetch(int row) const {
    return RawScalar({reinterpret_cast<const char*>(at(row, 0)), dtype}, row < rows);
  }
  __device__ __forceinline__ void prefetch(int row) const {
    if (row < rows) {
      ptx::prefetch_l2(at(row, 0));
    }
  }
  __device__ __forceinline__ void store(int row, int channel, float value) const {
    if (holds(row, channel)) {
      store_element(at(row, channel), dtype, 0, value);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Piece load_piece(int row, int channel) const {
    Piece piece;
    if (!holds(row, channel)) {
      return piece;
    }
    const std::byte* first = at(row, channel);
    if (is_bf16_piece(first, channel)) {
      return load_planes<1>(first, 0);
    }
    if (dtype == DELTARULE_F32 && channel + kPiece <= channels &&
        reinterpret_cast<uintptr_t>(first) % 16 == 0) {
      const float4 low = reinterpret_cast<const float4*>(first)[0];
      const float4 high = reinterpret_cast<const float4*>(first)[1];
      return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    with_element(dtype, [&]<typename Element>(Element) {
#pragma unroll
      for (int index = 0; index < kPiece; ++index) {
        if (channel + index < channels) {
          piece.at[index] = static_cast<float>(reinterpret_cast<const Element*>(first)[index]);
        }
      }
    });
    return piece;
  }

  __device__ __forceinline__ void store_piece(int row, int channel, const Piece& piece) const {
    if (!holds(row, channel)) {
      return;
    }
    std::byte* first = at(row, channel);
    if (is_bf16_piece(first, channel)) {
      store_planes(first, 1, 0, piece);
      return;
    }
    with_element(dtype, [&]<typename Element>(Element) {
#pragma unroll
      for (int index = 0; index < kPiece; ++index) {
        if (channel + index < channels) {
          reinterpret_cast<Element*>(first)[index] = static_cast<Element>(piece.at[index]);
        }
      }
    });
  }
};

// The threads that share a copy.
struct Copiers {
  int member;
  int size;
};

// One chunk of one head of Rows, from `first_column` on.
template <int kPlaneCount>
struct RowWindow {
  static constexpr int kPlanes = kPlaneCount;

  uint16_t* data;
  int64_t token_stride, plane_stride;
  int rows, columns;

  static __device__ __forceinline__ RowWindow of(const Rows& all, const Chunk& chunk, int head,
                                                 int first_column = 0) {
    return {all.data + chunk.batch * all.batch_stride + chunk.first_row * all.token_stride +
                head * all.head_stride + first_column,
            all.token_stride, all.plane_stride, chunk.rows, all.columns - first_column};
  }

  [[nodiscard]] __device__ __forceinline__ uint16_t* at(int row, int column, int plane = 0) const {
    return data + row * token_stride + plane * plane_stride + column;
  }
  [[nodiscard]] __device__ __forceinline__ bool holds(int row, int column) const {
    return row < rows && column < columns;
  }

  // Calls body(place in the tile, place here, whether that exists) for this thread's pieces.
  template <typename Body>
  __device__ __forceinline__ void for_pieces(const Tile<kPlanes>& tile, Copiers copiers,
                                             const Body& body) const {
    const int row_pieces = tile.columns / kPiece;
    const int column = copiers.member % row_pieces * kPiece;
    const int first_row = copiers.member / row_pieces;
    const int step = copiers.size / row_pieces;
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      uint16_t* place = at(first_row, column, plane);
#pragma unroll
      for (int skipped = 0; skipped < kChunk; skipped += step) {
        const int row = first_row + skipped;
        if (step <= kChunk || row < kChunk) {
          body(tile.at(row, column, plane), place, holds(row, column));
        }
        place += step * token_stride;
      }
    }
  }

  // Starts filling the tile, with zeros past the edges: 0 x NaN must not leak between sequences.
  __device__ __forceinline__ void fetch(const Tile<kPlanes>& tile, Copiers copiers) const {
    for_pieces(tile, copiers, [](std::byte* shared, const uint16_t* global, bool exists) {
      ptx::copy_async_16(ptx::shared_address(shared), global, exists ? 16 : 0);
    });
  }

  // A thread writes the pieces that it would fetch, so a fetch may follow with no barrier.
  __device__ __forceinline__ void write(const Tile<kPlanes>& tile, Copiers copiers) const {
    for_pieces(tile, copiers, [](const std::byte* shared, uint16_t* global, bool exists) {
      if (exists) {
        *reinterpret_cast<uint4*>(global) = *reinterpret_cast<const uint4*>(shared);
      }
    });
  }

  __device__ __forceinline__ void store_piece(int row, int column, const Piece& piece) const {
    if (holds(row, column)) {
      store_planes(at(row, column), kPlanes, 2 * plane_stride, piece);
    }
  }

  // A factor read straight from global memory, for tiles too large for shared memory.
  [[nodiscard]] __device__ __forceinline__ Factor<RowWindow> block(int row, int column) const {
    return {{at(row * kBlock, column * kBlock), token_stride, plane_stride, rows - row * kBlock,
             columns - column * kBlock}};
  }

  template <bool kAcross, bool kFlipped>
  __device__ __forceinline__ void load(int plane, uint32_t (&quarters)[4]) const {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int row = own_row(0) + 8 * (kAcross ? quarter / 2 : quarter % 2);
      const int column = own_column(0) + 8 * (kAcross ? quarter % 2 : quarter / 2);
      const uint32_t bits =
          holds(row, column) ? *reinterpret_cast<const uint32_t*>(at(row, column, plane)) : 0;
      quarters[quarter] = kFlipped ? ptx::transpose_matrix(bits) : bits;
    }
  }
};

// Starts a copy of `bytes`, of which those from `existing` on are zeros.
__device__ __forceinline__ void fetch_bytes(void* shared, const void* global, int bytes,
                                            int existing, Copiers copiers) {
#pragma unroll
  for (int skipped = 0; skipped < bytes; skipped += 16 * copiers.size) {
    if (const int offset = skipped + 16 * copiers.member; offset < bytes) {
      ptx::copy_async_16(ptx::shared_address(shared) + offset,
                         static_cast<const std::byte*>(global) + offset,
                         offset < existing ? 16 : 0);
    }
  }
}

__device__ __forceinline__ void fetch_bytes(void* shared, const void* global, int bytes,
                                            Copiers copiers) {
  fetch_bytes(shared, global, bytes, bytes, copiers);
}

// One step of a ring of stages, by the whole block: `refill` starts the copies into the stage that
// the last step used, and on return this step's stage is full. The first steps only refill.
template <typename Refill>
__device__ __forceinline__ void turn_ring(int stages, bool only_refill, const Refill& refill) {
  if (!only_refill) {
    ptx::wait_for_oldest_stage(stages);
    ptx::sync_roles();  // this step's stage is full, and the last step's is free
  }
  refill();
  ptx::commit_copies();
  if (stages == 1) {
    ptx::wait_copies<0>();
    ptx::sync_roles();  // the lone stage is full again
  }
}

}  // namespace deltarule::detail::gpu::backward
