// Matrices in shared memory, as TMA writes them and wgmma reads them: cut into panels of 128 bytes
// a row, in which row r keeps its 16-byte unit u at position u ^ (r % 8).
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/lanes.cuh"
#include "plan/tile_sizes.hpp"

namespace deltarule::detail::gpu {

// The offset of a row's byte in its panel.
template <typename Integer>
__device__ __forceinline__ Integer swizzled(Integer row, Integer byte) {
  return row * kPanelRowBytes + (byte ^ (row & 7) * 16);
}

// Where a lane points ldmatrix or stmatrix in 16 rows of a panel, to move their 32 bytes number
// `step`. The four 8x8 quarters are taken down first, or across first.
template <bool kAcross = false>
__device__ __forceinline__ uint32_t matrix_offset(int step, int lane) {
  const int row = kAcross ? (lane & 7) + (lane >> 4) * 8 : lane & 15;
  const int unit = (kAcross ? lane >> 3 & 1 : lane >> 4) ^ (lane & 7);
  return (row * kPanelRowBytes + unit * 16) ^ step * 32;
}

// A matrix of kRows rows: as many panels as it needs, one after another from `data` on.
template <int kRows>
struct Panels {
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kBlockRowBytes = kBlock * kPanelRowBytes;

  std::byte* data;

  template <typename Value>
  [[nodiscard]] __device__ __forceinline__ Value& at(unsigned row, unsigned byte) const {
    return *reinterpret_cast<Value*>(data + byte / kPanelRowBytes * kPanelBytes +
                                     swizzled(row, byte % kPanelRowBytes));
  }
  // `row` is a multiple of 8.
  [[nodiscard]] __device__ __forceinline__ Panels from_row(int row) const {
    return {data + row * kPanelRowBytes};
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t address(int panel = 0) const {
    return ptx::shared_address(data) + panel * kPanelBytes;
  }

  // This lane's address for moving a 16x16 block of 16-bit elements.
  template <bool kAcross = false>
  [[nodiscard]] __device__ __forceinline__ uint32_t block_address(int row, int column,
                                                                  int lane) const {
    return address(column >> 2) + row * kBlockRowBytes + matrix_offset<kAcross>(column & 3, lane);
  }

  // Bytes to the 32 of each row that are number `step`.
  __device__ __forceinline__ static constexpr uint32_t column_offset(int step) {
    return step / 4 * kPanelBytes + step % 4 * 32;
  }
  // Bytes to a panel's sixteen rows number `step`.
  __device__ __forceinline__ static constexpr uint32_t row_offset(int step, int panel) {
    return panel * kPanelBytes + step * kBlockRowBytes;
  }
  // Sixteen columns, or sixteen rows, as one step of the depth of a wgmma.
  [[nodiscard]] __device__ __forceinline__ ptx::Operand columns(int step) const {
    return ptx::Operand::at(address()).advanced(column_offset(step));
  }
  [[nodiscard]] __device__ __forceinline__ ptx::Operand rows(int step, int panel = 0) const {
    return ptx::Operand::at(address()).advanced(row_offset(step, panel));
  }
  // Sixteen rows across the first two panels.
  [[nodiscard]] __device__ __forceinline__ ptx::Operand wide_rows(int step) const {
    return ptx::Operand::at(address(), kPanelBytes).advanced(row_offset(step, 0));
  }
};

// The memory of one panel of 16-bit elements.
template <int kRows>
struct alignas(1024) Panel {
  std::byte bytes[Panels<kRows>::kPanelBytes];

  template <typename Value>
  __device__ __forceinline__ Value& at(int row, int column) {
    return *reinterpret_cast<Value*>(bytes + swizzled(row, 2 * column));
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t address() const {
    return ptx::shared_address(bytes);
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t block_address(int row, int column,
                                                                  const Lane& lane) {
    return matrix().block_address(row, column, lane.index);
  }
  // The matrix that starts with this panel.
  __device__ __forceinline__ Panels<kRows> matrix() { return {bytes}; }
};

}  // namespace deltarule::detail::gpu
