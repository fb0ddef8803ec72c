// Operands of one to three bf16 planes, and the layouts in which the backward stores their blocks.
#pragma once

#include <cstddef>

#include "cuda/tile/fragments.cuh"
#include "cuda/tile/reduce.cuh"
#include "plan/backward_layout.hpp"

namespace deltarule::detail::gpu::backward {

template <int kPlanes>
using Left = LeftFragment<Bf16, kPlanes>;
template <int kPlanes>
using Right = RightFragment<Bf16, kPlanes>;

template <int kPlanes>
__device__ __forceinline__ Left<kPlanes> narrow(Block block) {
  Left<kPlanes> operand;
#pragma unroll
  for (int index = 0; index < 4 * kPlanes; ++index) {
    const int quarter = index % 4;
    operand.quarters[index / 4][quarter] = take_plane(block[2 * quarter], block[2 * quarter + 1]);
  }
  return operand;
}

// The pair whose planes are bits_of(0), bits_of(1) and so on.
template <int kPlanes, typename BitsOf>
__device__ __forceinline__ float2 sum_planes(const BitsOf& bits_of) {
  float2 sum = unpack<Bf16>(bits_of(0));
#pragma unroll
  for (int plane = 1; plane < kPlanes; ++plane) {
    const float2 part = unpack<Bf16>(bits_of(plane));
    sum = make_float2(sum.x + part.x, sum.y + part.y);
  }
  return sum;
}

template <int kPlanes>
__device__ __forceinline__ Block widen(const Left<kPlanes>& operand) {
  Block block;
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    const float2 pair =
        sum_planes<kPlanes>([&](int plane) { return operand.quarters[plane][quarter]; });
    block[2 * quarter] = pair.x;
    block[2 * quarter + 1] = pair.y;
  }
  return block;
}

// A stored block, as a factor of a product.
template <typename Place, bool kTransposed = false>
struct Factor {
  Place place;

  [[nodiscard]] __device__ __forceinline__ Factor<Place, !kTransposed> transposed() const {
    return {place};
  }

  template <Side kSide>
  __device__ __forceinline__ operator Fragment<kSide, Bf16, Place::kPlanes>() const {  // NOLINT
    Fragment<kSide, Bf16, Place::kPlanes> operand;
    constexpr bool kFlipped = kTransposed == (kSide == Side::kLeft);
#pragma unroll
    for (int plane = 0; plane < Place::kPlanes; ++plane) {
      place.template load<kTransposed, kFlipped>(plane, operand.quarters[plane]);
    }
    return operand;
  }
};

template <typename Place, bool kTransposed>
__device__ __forceinline__ Left<Place::kPlanes> left(const Factor<Place, kTransposed>& factor) {
  return factor;
}
template <typename Place, bool kTransposed>
__device__ __forceinline__ Right<Place::kPlanes> right(const Factor<Place, kTransposed>& factor) {
  return factor;
}

// A block in shared memory, by the distances between its rows and its 8x8 quarters.
template <int kPlaneCount>
struct SharedPlace {
  static constexpr int kPlanes = kPlaneCount;

  std::byte* data;
  int row_bytes, down_bytes, across_bytes, plane_bytes;

  // Quarters are taken down the block first, or across it first. kFlipped transposes each one.
  template <bool kAcross>
  [[nodiscard]] __device__ __forceinline__ uint32_t lane_address(int plane) const {
    const int first = lane_index() / 8 % 2;
    const int second = lane_index() / 16;
    return ptx::shared_address(data) + plane * plane_bytes + lane_index() % 8 * row_bytes +
           (kAcross ? second : first) * down_bytes + (kAcross ? first : second) * across_bytes;
  }

  template <bool kAcross, bool kFlipped>
  __device__ __forceinline__ void load(int plane, uint32_t (&quarters)[4]) const {
    ptx::load_matrices<kFlipped>(quarters, lane_address<kAcross>(plane));
  }

  template <bool kTransposed = false>
  __device__ __forceinline__ void store(const Left<kPlanes>& operand) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
#if __CUDA_ARCH__ >= 900
      ptx::store_matrices<kTransposed>(lane_address<kTransposed>(plane), operand.quarters[plane]);
#else
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const uint32_t bits = operand.quarters[plane][quarter];
        const int down = kTransposed ? quarter / 2 : quarter % 2;
        const int across = kTransposed ? quarter % 2 : quarter / 2;
        *reinterpret_cast<uint32_t*>(data + plane * plane_bytes + lane_index() / 4 * row_bytes +
                                     down * down_bytes + across * across_bytes +
                                     lane_index() % 4 * 4) =
            kTransposed ? ptx::transpose_matrix(bits) : bits;
      }
#endif
    }
  }
};

// Row-major bf16 in shared memory.
template <int kPlanes>
struct Tile {
  std::byte* data;
  int columns;
  int rows = kChunk;

  [[nodiscard]] __device__ __forceinline__ int pitch() const { return row_pitch(columns); }
  [[nodiscard]] __device__ __forceinline__ int bytes() const { return kPlanes * rows * pitch(); }
  [[nodiscard]] __device__ __forceinline__ std::byte* at(int row, int column, int plane = 0) const {
    return data + (plane * rows + row) * pitch() + column * 2;
  }
  [[nodiscard]] __device__ __forceinline__ Factor<SharedPlace<kPlanes>> block(int row,
                                                                              int column) const {
    return {{at(row * kBlock, column * kBlock), pitch(), 8 * pitch(), 16, rows * pitch()}};
  }
};

// Blocks one after another, each as its planes' quarters. A warp writes them in whole cache lines.
template <int kPlanes>
struct Packed {
  std::byte* data;

  [[nodiscard]] __device__ __forceinline__ Factor<SharedPlace<kPlanes>> block(int index) const {
    return {{data + index * kPlanes * kBlockBytes, 16, 128, 256, kBlockBytes}};
  }
  // Of a lower triangle.
  [[nodiscard]] __device__ __forceinline__ Factor<SharedPlace<kPlanes>> block(int row,
                                                                              int column) const {
    return block(row * (row + 1) / 2 + column);
  }

  // These also work in global memory.
  __device__ __forceinline__ void store(int index, const Left<kPlanes>& operand) const {
    auto* words = reinterpret_cast<uint32_t*>(data + index * kPlanes * kBlockBytes) + lane_index();
#pragma unroll
    for (int quarter = 0; quarter < 4 * kPlanes; ++quarter) {
      words[32 * quarter] = operand.quarters[quarter / 4][quarter % 4];
    }
  }
  __device__ __forceinline__ void store(int row, int column, const Left<kPlanes>& operand) const {
    store(row * (row + 1) / 2 + column, operand);
  }
};

}  // namespace deltarule::detail::gpu::backward
