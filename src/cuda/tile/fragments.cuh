// Matrices in a warp's registers, as the tensor cores lay them out, and their products by mma.sync.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/ptx/mma.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/lanes.cuh"
#include "plan/tile_sizes.hpp"

namespace deltarule::detail::gpu {

// Where this lane's entry number `entry` of a 16x16 block lies.
__device__ __forceinline__ int own_row(int entry) { return quad_index() + entry / 2 % 2 * 8; }
__device__ __forceinline__ int own_column(int entry) {
  return quad_lane() * 2 + entry % 2 + entry / 4 * 8;
}

struct Block;

// Sixteen rows of an fp32 matrix, block after block. mma.sync and wgmma agree on this layout. It
// starts undefined, so that a product can overwrite it for nothing.
template <int kColumns>
struct Accumulator {
  static constexpr int kEntries = kColumns / 2;  // of a lane
  static constexpr int kBlocks = kColumns / kBlock;

  float entries[kEntries];

  __device__ __forceinline__ float& operator[](int entry) { return entries[entry]; }
  __device__ __forceinline__ float operator[](int entry) const { return entries[entry]; }

  // The columns from index * kWidth on.
  template <int kWidth>
  __device__ __forceinline__ Accumulator<kWidth>& part(int index) {
    return reinterpret_cast<Accumulator<kWidth>&>(entries[index * kWidth / 2]);
  }
  __device__ __forceinline__ Block& block(int index) {
    return reinterpret_cast<Block&>(entries[8 * index]);
  }
  [[nodiscard]] __device__ __forceinline__ const Block& block(int index) const {
    return reinterpret_cast<const Block&>(entries[8 * index]);
  }

  // Eight columns: what one mma.sync writes.
  __device__ __forceinline__ auto& half_block(int index) {
    return reinterpret_cast<float(&)[4]>(entries[4 * index]);
  }
  [[nodiscard]] __device__ __forceinline__ const auto& half_block(int index) const {
    return reinterpret_cast<const float(&)[4]>(entries[4 * index]);
  }

  __device__ __forceinline__ Accumulator& operator*=(float factor) {
#pragma unroll
    for (int entry = 0; entry < kEntries; ++entry) {
      entries[entry] *= factor;
    }
    return *this;
  }
};

// 16x16 accumulators that start at zero.
struct Block : Accumulator<kBlock> {
  __device__ __forceinline__ Block() : Accumulator{} {}
};

// Entry by entry.
template <typename Operation>
__device__ __forceinline__ Block combine(Block left, const Block& right,
                                         const Operation& operation) {
#pragma unroll
  for (int entry = 0; entry < 8; ++entry) {
    left[entry] = operation(left[entry], right[entry]);
  }
  return left;
}
__device__ __forceinline__ Block operator*(const Block& left, const Block& right) {
  return combine(left, right, [](float a, float b) { return a * b; });
}
__device__ __forceinline__ Block operator+(const Block& left, const Block& right) {
  return combine(left, right, [](float a, float b) { return a + b; });
}
__device__ __forceinline__ Block operator-(const Block& block) {
  return combine(block, block, [](float a, float /*same*/) { return -a; });
}

// Every row is `entries`.
__device__ __forceinline__ Block by_columns(const float* entries) {
  Block block;
#pragma unroll
  for (int entry = 0; entry < 8; entry += 2) {
    const float2 pair = *reinterpret_cast<const float2*>(entries + own_column(entry));
    block[entry] = pair.x;
    block[entry + 1] = pair.y;
  }
  return block;
}

// Multiplies each column by its entry in `scales`.
template <typename Matrix>
[[nodiscard]] __device__ __forceinline__ Matrix scale_columns(Matrix matrix, const float* scales) {
#pragma unroll
  for (int half = 0; half < Matrix::kEntries / 4; ++half) {
    const float2 pair = *reinterpret_cast<const float2*>(scales + 8 * half + 2 * quad_lane());
#pragma unroll
    for (int entry = 0; entry < 4; ++entry) {
      matrix[4 * half + entry] *= entry % 2 == 0 ? pair.x : pair.y;
    }
  }
  return matrix;
}

// The two sides of a product hold their 8x8 quarters in different orders.
enum class Side : uint8_t { kLeft, kRight };

// A 16x16 operand of 16-bit elements. It stands for the sum of its planes: each holds what the
// rounding of those before it lost.
template <Side, typename Element, int kPlanes>
struct Fragment {
  uint32_t quarters[kPlanes][4];

  // A pair of elements of the first plane.
  __device__ __forceinline__ uint32_t& operator[](int quarter) { return quarters[0][quarter]; }
  __device__ __forceinline__ uint32_t operator[](int quarter) const { return quarters[0][quarter]; }
};
template <typename Element, int kPlanes = 1>
using LeftFragment = Fragment<Side::kLeft, Element, kPlanes>;
template <typename Element, int kPlanes = 1>
using RightFragment = Fragment<Side::kRight, Element, kPlanes>;

// These two take no instruction.
template <typename Element>
__device__ __forceinline__ RightFragment<Element> transposed(const LeftFragment<Element>& left) {
  return {{{left[0], left[2], left[1], left[3]}}};
}
template <typename Element>
__device__ __forceinline__ LeftFragment<Element> transposed(const RightFragment<Element>& right) {
  return {{{right[0], right[2], right[1], right[3]}}};
}

// These move a block in shared memory. Lane l gives the address of row l % 16, at column l / 16
// * 8.
template <typename Element>
__device__ __forceinline__ LeftFragment<Element> load_left(uint32_t address) {
  LeftFragment<Element> fragment;
  ptx::load_matrices(fragment.quarters[0], address);
  return fragment;
}
template <typename Element>
__device__ __forceinline__ RightFragment<Element> load_right(uint32_t address) {
  RightFragment<Element> fragment;
  ptx::load_matrices<true>(fragment.quarters[0], address);
  return fragment;
}
template <Side kSide, typename Element>
__device__ __forceinline__ void store_fragment(uint32_t address,
                                               const Fragment<kSide, Element, 1>& fragment) {
  ptx::store_matrices<kSide == Side::kRight>(address, fragment.quarters[0]);
}

// Rounds a pair to bf16, and leaves in it what the rounding lost.
__device__ __forceinline__ uint32_t take_plane(float& low, float& high) {
  const uint32_t bits = pack<Bf16>(low, high);
  const float2 taken = unpack<Bf16>(bits);
  low = __fadd_rn(low, -taken.x);
  high = __fadd_rn(high, -taken.y);
  return bits;
}

template <typename Element>
__device__ __forceinline__ LeftFragment<Element> round_to(const Accumulator<kBlock>& block) {
  LeftFragment<Element> fragment;
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    fragment[quarter] = pack<Element>(block[2 * quarter], block[2 * quarter + 1]);
  }
  return fragment;
}

template <typename Element, int kBlocks>
__device__ __forceinline__ void round_into(LeftFragment<Element> (&fragments)[kBlocks],
                                           const Accumulator<kBlocks * kBlock>& matrix) {
#pragma unroll
  for (int block = 0; block < kBlocks; ++block) {
    fragments[block] = round_to<Element>(matrix.block(block));
  }
}

// sum += left right, smallest terms first and without those below the precision kept. kWhole keeps
// all four terms of two planes, for a caller whose roundings must cancel.
template <bool kWhole = false, typename Element, int kLeftPlanes, int kRightPlanes>
__device__ __forceinline__ void add_product(Accumulator<kBlock>& sum,
                                            const LeftFragment<Element, kLeftPlanes>& left,
                                            const RightFragment<Element, kRightPlanes>& right) {
  constexpr int kDeepest = kWhole ? 2 : std::max(kLeftPlanes, kRightPlanes) - 1;
#pragma unroll
  for (int pair = kLeftPlanes * kRightPlanes - 1; pair >= 0; --pair) {
    if (pair / kRightPlanes + pair % kRightPlanes <= kDeepest) {
      const uint32_t(&a)[4] = left.quarters[pair / kRightPlanes];
      const uint32_t(&b)[4] = right.quarters[pair % kRightPlanes];
      ptx::mma_16x8x16<Element>(sum.half_block(0), a, b[0], b[1]);
      ptx::mma_16x8x16<Element>(sum.half_block(1), a, b[2], b[3]);
    }
  }
}

}  // namespace deltarule::detail::gpu
