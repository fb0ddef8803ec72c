// Loads from rows of any alignment straight into registers.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm80/warp.cuh"

namespace deltarule::detail::sm80 {

// The same few bytes of four rows. They stay as loaded until used, so that loads overlap.
struct RowPieces {
  uint32_t words[4][4];

  // kBytes from `offset` in rows first, first + step, ...; zeros past the width or row `count`.
  template <int kBytes>
  __device__ __forceinline__ void load(const Rows& rows, int first, int step, int count,
                                       int offset) {
    const bool whole = rows.aligned(kBytes) && rows.width % kBytes == 0;
    if (whole) {
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) {
        const int row = first + piece * step;
        load_whole<kBytes>(words[piece], rows.row(row) + offset,
                           row < count && offset < rows.width);
      }
    } else {
#pragma unroll
      for (int piece = 0; piece < 4; ++piece) {
        const int row = first + piece * step;
        load_halves<kBytes>(words[piece], rows.row(row) + offset,
                            row < count ? rows.width - offset : 0);
      }
    }
  }

  template <typename Element>
  [[nodiscard]] __device__ __forceinline__ float element(int piece, int index) const {
    if constexpr (kIsFloat<Element>) {
      return __uint_as_float(words[piece][index]);
    } else {
      const float2 pair = gpu::unpack<Element>(words[piece][index / 2]);
      return index % 2 == 0 ? pair.x : pair.y;
    }
  }

 private:
  template <int kBytes>
  static __device__ __forceinline__ void load_whole(uint32_t (&piece)[4], const std::byte* source,
                                                    bool present) {
    if constexpr (kBytes == 16) {
      const uint4 loaded = present ? __ldg(reinterpret_cast<const uint4*>(source)) : uint4{};
      piece[0] = loaded.x;
      piece[1] = loaded.y;
      piece[2] = loaded.z;
      piece[3] = loaded.w;
    } else {
      const uint2 loaded = present ? __ldg(reinterpret_cast<const uint2*>(source)) : uint2{};
      piece[0] = loaded.x;
      piece[1] = loaded.y;
    }
  }

  template <int kBytes>
  static __device__ __forceinline__ void load_halves(uint32_t (&piece)[4], const std::byte* source,
                                                     int present_bytes) {
    const auto* halves = reinterpret_cast<const uint16_t*>(source);
#pragma unroll
    for (int word = 0; word < kBytes / 4; ++word) {
      const uint32_t low = 4 * word < present_bytes ? __ldg(halves + 2 * word) : 0U;
      const uint32_t high = 4 * word + 2 < present_bytes ? __ldg(halves + 2 * word + 1) : 0U;
      piece[word] = low | high << 16U;
    }
  }
};

// A lane a row: starts the whole chunk on its way from DRAM, while registers take it piecewise.
__device__ __forceinline__ void prefetch_rows(const Rows& rows, int count) {
  constexpr int kLineBytes = 128;
  if (lane_index() < count) {
#pragma unroll 1
    for (int offset = 0; offset < rows.width; offset += kLineBytes) {
      ptx::prefetch_l2(rows.row(lane_index()) + offset);
    }
  }
}

}  // namespace deltarule::detail::sm80
