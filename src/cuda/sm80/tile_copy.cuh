// Copies rows of any alignment into shared memory, and pads them with zeros.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/warp.cuh"

namespace deltarule::detail::sm80 {

inline constexpr int kCopyBytes = 16;

// The threads that share a copy: whole warps.
struct Copiers {
  int index;
  int count;
};

// Rows in shared memory, measured in bytes.
struct SharedTile {
  std::byte* data;
  int pitch;
  int rows;
  int width;
};

static __device__ __noinline__ void copy_unaligned(std::byte* destination, const std::byte* source,
                                                   int present_bytes) {
  const auto* halves = reinterpret_cast<const uint16_t*>(source);
  uint32_t words[4] = {};
#pragma unroll
  for (int half = 0; half < 8; ++half) {
    words[half / 2] |= 2 * half < present_bytes ? uint32_t{halves[half]} << (half % 2 * 16U) : 0U;
  }
  *reinterpret_cast<uint4*>(destination) = {words[0], words[1], words[2], words[3]};
}

// Fills the tile from the first `count` rows of `source`. Complete after ptx::wait_copies.
__device__ __forceinline__ void copy_tile(const SharedTile& tile, const Rows& source, int count,
                                          const Copiers& copiers) {
  constexpr int kRowLanes = 8;
  const bool aligned = source.aligned(kCopyBytes);
  const int first_byte = copiers.index % kRowLanes * kCopyBytes;
#pragma unroll 1
  for (int row = copiers.index / kRowLanes; row < tile.rows; row += copiers.count / kRowLanes) {
    std::byte* to = tile.data + row * tile.pitch;
    const std::byte* from = source.row(row);
    const int present = row < count ? source.width : 0;
    if (aligned) {
      const uint32_t address = ptx::shared_address(to);
#pragma unroll 2
      for (int byte = first_byte; byte < tile.width; byte += kRowLanes * kCopyBytes) {
        ptx::copy_async_16(address + byte, from + byte, min(max(present - byte, 0), kCopyBytes));
      }
    } else {
#pragma unroll 1
      for (int byte = first_byte; byte < tile.width; byte += kRowLanes * kCopyBytes) {
        copy_unaligned(to + byte, from + byte, present - byte);
      }
    }
  }
}

}  // namespace deltarule::detail::sm80
