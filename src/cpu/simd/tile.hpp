// A block of a matrix product, held in registers.
#pragma once

#include "cpu/simd/vector.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

// The shape that keeps the multipliers busy without spilling.
inline constexpr int kTileVectors = kRegisters == 32 && kLanes == 4 ? 4 : 2;
inline constexpr int kTileRows = kRegisters / 2 / kTileVectors;
inline constexpr int kTileColumns = kTileVectors * kLanes;

template <int kRows = kTileRows, int kVectors = kTileVectors>
struct Tile {
  Floats at[kRows][kVectors] = {};

  // at[row] += sum over i < depth of left[row * row_stride + i * depth_stride] * (row i of right).
  DELTARULE_INLINE void add_product(const float* left, int64_t row_stride, int64_t depth_stride,
                                    const float* right, int64_t right_stride, int depth) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < depth; ++i) {
      Floats right_row[kVectors];
      DELTARULE_UNROLL
      for (int64_t vector = 0; vector < kVectors; ++vector) {
        right_row[vector] = load(right + i * right_stride + vector * kLanes);
      }
      add_outer_product<multiply_add>(left + i * depth_stride, row_stride, right_row);
    }
  }

  // at[row] += left[row * row_stride] * right.
  template <Floats (*kMultiplyAdd)(Floats, Floats, Floats)>
  DELTARULE_INLINE void add_outer_product(const float* left, int64_t row_stride,
                                          const Floats* right) {
    DELTARULE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = broadcast(left[row * row_stride]);
      DELTARULE_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        at[row][vector] = kMultiplyAdd(factor, right[vector], at[row][vector]);
      }
    }
  }

  // Calls visitor(row, first column, vector&) for each vector.
  template <typename Visitor>
  DELTARULE_INLINE void for_each(Visitor visitor) {
    DELTARULE_UNROLL
    for (int64_t row = 0; row < kRows; ++row) {
      DELTARULE_UNROLL
      for (int64_t vector = 0; vector < kVectors; ++vector) {
        visitor(row, vector * kLanes, at[row][vector]);
      }
    }
  }
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
