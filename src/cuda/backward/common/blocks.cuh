// Products of 16x16 blocks by one warp, with operands of one to three bf16 planes.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/element.cuh"
#include "plan/backward_layout.hpp"

namespace deltarule::detail::gpu::backward {

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int lane_index() { return thread_index() % 32; }
// The shuffle tells the compiler that the whole warp takes the same branches.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kFullWarp, thread_index() / 32, 0);
}

// A lane holds elements (own_row(e), own_column(e)) of a block, for e from 0 to 7.
__device__ __forceinline__ int own_row(int element) {
  return lane_index() / 4 + element / 2 % 2 * 8;
}
__device__ __forceinline__ int own_column(int element) {
  return lane_index() % 4 * 2 + element % 2 + element / 4 * 8;
}

struct Block {
  float halves[2][4] = {};

  __device__ __forceinline__ float& operator[](int element) {
    return halves[element / 4][element % 4];
  }
  __device__ __forceinline__ float operator[](int element) const {
    return halves[element / 4][element % 4];
  }
};

// Element by element.
template <typename Operation>
__device__ __forceinline__ Block combine(Block left, const Block& right,
                                         const Operation& operation) {
#pragma unroll
  for (int element = 0; element < 8; ++element) {
    left[element] = operation(left[element], right[element]);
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

// The two sides of a product hold their quarters in different orders.
enum class Side : uint8_t { kLeft, kRight };

template <Side, int kPlanes>
struct Operand {
  uint32_t quarters[kPlanes][4];
};
template <int kPlanes>
using Left = Operand<Side::kLeft, kPlanes>;
template <int kPlanes>
using Right = Operand<Side::kRight, kPlanes>;

// sum += left right, smallest terms first and without those below the precision kept. kWhole keeps
// all four of two planes: a pair of tokens enters a gate's gradient twice, and must cancel.
template <bool kWhole = false, int kLeftPlanes, int kRightPlanes>
__device__ __forceinline__ void add_product(Block& sum, const Left<kLeftPlanes>& left,
                                            const Right<kRightPlanes>& right) {
  constexpr int kDeepest = kWhole ? 2 : std::max(kLeftPlanes, kRightPlanes) - 1;
#pragma unroll
  for (int pair = kLeftPlanes * kRightPlanes - 1; pair >= 0; --pair) {
    if (pair / kRightPlanes + pair % kRightPlanes <= kDeepest) {
      const uint32_t(&a)[4] = left.quarters[pair / kRightPlanes];
      const uint32_t(&b)[4] = right.quarters[pair % kRightPlanes];
      ptx::mma_16x8x16<Bf16>(sum.halves[0], a, b[0], b[1]);
      ptx::mma_16x8x16<Bf16>(sum.halves[1], a, b[2], b[3]);
    }
  }
}

// Rounds a pair to bf16, and leaves in it what the rounding lost.
__device__ __forceinline__ uint32_t take_plane(float& low, float& high) {
  const uint32_t bits = pack<Bf16>(low, high);
  const float2 taken = unpack<Bf16>(bits);
  low = __fadd_rn(low, -taken.x);
  high = __fadd_rn(high, -taken.y);
  return bits;
}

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

// Every row is `entries`.
__device__ __forceinline__ Block by_columns(const float* entries) {
  Block block;
#pragma unroll
  for (int element = 0; element < 8; element += 2) {
    const float2 pair = *reinterpret_cast<const float2*>(entries + own_column(element));
    block[element] = pair.x;
    block[element + 1] = pair.y;
  }
  return block;
}

// Multiplies each column by its entry in `scales`.
__device__ __forceinline__ Block scale_columns(Block block, const float* scales) {
  return block * by_columns(scales);
}

// Sums over the lanes whose indices differ only in the bits from kLowest to kHighest.
template <int kLowest, int kHighest>
__device__ __forceinline__ float sum_lanes(float value) {
#pragma unroll
  for (int bit = kLowest; bit <= kHighest; bit *= 2) {
    value += __shfl_xor_sync(kFullWarp, value, bit);
  }
  return value;
}

// A stored block, as a factor of a product.
template <typename Place, bool kTransposed = false>
struct Factor {
  Place place;

  [[nodiscard]] __device__ __forceinline__ Factor<Place, !kTransposed> transposed() const {
    return {place};
  }

  template <Side kSide>
  __device__ __forceinline__ operator Operand<kSide, Place::kPlanes>() const {  // NOLINT
    Operand<kSide, Place::kPlanes> operand;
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
