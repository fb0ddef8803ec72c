// A warp's copies between rows of any alignment in global memory and padded rows in shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/prefill/two_pass/token_rows.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/tile/lanes.cuh"
#include "plan/prefill_two_pass.hpp"

namespace deltarule::detail::gpu::prefill::two_pass {

inline constexpr int kCopyBytes = 16;
inline constexpr int kBandRows = 8;  // that one warp copies where a block shares a tile

// Rows in shared memory, `width` bytes each and then their padding.
struct Tile {
  std::byte* data;
  int width;

  [[nodiscard]] __device__ __forceinline__ int pitch() const { return width + kRowPadding; }
  [[nodiscard]] __device__ __forceinline__ Tile from_row(int row) const {
    return {data + row * pitch(), width};
  }
  template <typename Value>
  [[nodiscard]] __device__ __forceinline__ Value& at(int row, int byte) const {
    return *reinterpret_cast<Value*>(data + row * pitch() + byte);
  }
};

template <int kRows>
__device__ __forceinline__ void load_unaligned(const Tile& tile, const Rows& source, int count) {
#pragma unroll 1
  for (int first = ptx::opaque(0); first < kRows; first += kBandRows) {
#pragma unroll 1
    for (int byte = 2 * lane_index(); byte < tile.width; byte += 2 * 32) {
      const int present_rows = byte < source.width ? count - first : 0;
      const std::byte* from = source.row(first) + byte;
      uint16_t loaded[kBandRows];
#pragma unroll
      for (int row = 0; row < kBandRows; ++row, from += source.stride) {
        loaded[row] = row < present_rows ? *reinterpret_cast<const uint16_t*>(from) : 0;
      }
#pragma unroll
      for (int row = 0; row < kBandRows; ++row) {
        tile.at<uint16_t>(first + row, byte) = loaded[row];
      }
    }
  }
}

__device__ __forceinline__ void store_unaligned(const Tile& tile, const Rows& destination,
                                                int count) {
#pragma unroll 1
  for (int row = ptx::opaque(0); row < count; ++row) {
#pragma unroll 1
    for (int byte = 2 * lane_index(); byte < destination.width; byte += 2 * 32) {
      *reinterpret_cast<uint16_t*>(destination.row(row) + byte) = tile.at<uint16_t>(row, byte);
    }
  }
}

// A copy reads its lane anew, or its addresses stay in registers between calls. A warp that does
// nothing but copy, and knows its rows to be aligned, wants just that.
template <bool kStreams>
__device__ __forceinline__ int copying_lane() {
  return kStreams ? lane_index() : ptx::lane_index();
}

// Fills kRows rows from the first `count` of `source`, and with zeros past those and past its
// width. Complete after ptx::wait_copies. Unroll only for a width that is known at compile time.
template <int kRows, int kRowLanes = 8, int kUnroll = 1, bool kStreams = false>
__device__ __forceinline__ void load_rows(const Tile& tile, const Rows& source, int count) {
  if (!kStreams && !source.is_made_of(kCopyBytes)) {
    load_unaligned<kRows>(tile, source, count);
    return;
  }
  constexpr int kRowStep = 32 / kRowLanes;
  constexpr int kByteStep = kRowLanes * kCopyBytes;
  const int lane = copying_lane<kStreams>();
  const int lane_row = lane / kRowLanes;
  const int lane_byte = lane % kRowLanes * kCopyBytes;
#pragma unroll kUnroll
  for (int byte = 0; byte < tile.width; byte += kByteStep) {
    const int present_rows = byte + lane_byte < source.width ? count - lane_row : 0;
    const uint32_t to = ptx::shared_address(&tile.at<std::byte>(lane_row, lane_byte)) + byte;
    const std::byte* from = source.row(lane_row) + lane_byte;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowStep, from += kRowStep * source.stride) {
      if (byte + kByteStep <= tile.width || byte + lane_byte < tile.width) {
        ptx::copy_async_16(to + row * tile.pitch(), from + byte,
                           row < present_rows ? kCopyBytes : 0);
      }
    }
  }
}

// Stores the first `count` of kRows rows, as far as the destination's width.
template <int kRows, int kRowLanes = 8, bool kStreams = false>
__device__ __forceinline__ void store_rows(const Tile& tile, const Rows& destination, int count) {
  if (!kStreams && !destination.is_made_of(kCopyBytes)) {
    store_unaligned(tile, destination, min(count, kRows));
    return;
  }
  constexpr int kRowStep = 32 / kRowLanes;
  const int lane = copying_lane<kStreams>();
  const int lane_row = lane / kRowLanes;
#pragma unroll 1
  for (int byte = lane % kRowLanes * kCopyBytes; byte < destination.width;
       byte += kRowLanes * kCopyBytes) {
    std::byte* to = destination.row(lane_row) + byte;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowStep, to += kRowStep * destination.stride) {
      const uint4 piece = tile.at<uint4>(lane_row + row, byte);
      if (row < count - lane_row) {
        *reinterpret_cast<uint4*>(to) = piece;
      }
    }
  }
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
