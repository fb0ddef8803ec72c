// Shared-memory panels, and where a thread's fragments lie in them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/tile/element.cuh"
#include "plan/prefill_fused_cost.hpp"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kGroupThreads = 128;
inline constexpr int kBlock = 16;  // a warp's rows, and the depth of one product
inline constexpr int kBlocks = kChunk / kBlock;
inline constexpr int kKeySteps = kHeadDim / kBlock;
inline constexpr int kPanelSteps = kGroupColumns / kBlock;
inline constexpr int kRowBytes = 128;
inline constexpr int kPanelBytes = kChunk * kRowBytes;
inline constexpr int kBlockRowBytes = kBlock * kRowBytes;

// A warp's 16 rows of a matrix with a column for each token, as accumulators.
using TokenBlocks = float[8 * kBlocks];

// 64 rows of 64 16-bit elements. Row r keeps its 16-byte unit u at position u ^ (r % 8).
struct alignas(1024) Panel {
  std::byte bytes[kPanelBytes];

  __device__ __forceinline__ static int offset(int row, int column) {
    return row * kRowBytes + (column * 2 ^ (row & 7) * 16);
  }
  template <typename T>
  __device__ __forceinline__ T& at(int row, int column) {
    return *reinterpret_cast<T*>(bytes + offset(row, column));
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t address() const {
    return ptx::shared_address(bytes);
  }
  [[nodiscard]] __device__ __forceinline__ ptx::Operand operand() const {
    return ptx::Operand::at(address());
  }
};

// Bytes from a tile's first panel to its 16 columns number `step`, as wgmma addresses them.
__device__ __forceinline__ constexpr uint32_t column_step(int step) {
  return step / 4 * kPanelBytes + step % 4 * 32;
}

// A thread's place in its warpgroup. In a 16x16 block of accumulators, element e lies in row
// `row + 8 * (e / 2 % 2)` and column `column + 8 * (e / 4) + e % 2`.
struct Lane {
  int group;
  int warp;
  int index;

  __device__ __forceinline__ static Lane here() {
    // The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
    const int warp = __shfl_sync(kFullWarp, static_cast<int>(threadIdx.x / 32), 0);
    return {warp >> 2, warp & 3, static_cast<int>(threadIdx.x % 32)};
  }
  // Hides the lane from the compiler, which would otherwise compute every address that follows
  // from it once, and keep them all in registers.
  [[nodiscard]] __device__ __forceinline__ Lane afresh() const {
    return {group, warp, ptx::lane_index()};
  }
  [[nodiscard]] __device__ __forceinline__ int thread() const { return warp * 32 + index; }
  [[nodiscard]] __device__ __forceinline__ int row() const { return index >> 2; }
  [[nodiscard]] __device__ __forceinline__ int column() const { return (index & 3) * 2; }

  // This lane's address for moving the 16x16 block (block_row, step) of a tile as four matrices.
  [[nodiscard]] __device__ __forceinline__ uint32_t block(const Panel& tile, int block_row,
                                                          int step) const {
    const uint32_t within = (index & 15) * kRowBytes + ((index >> 4) ^ (index & 7)) * 16;
    return tile.address() + block_row * kBlockRowBytes + (step >> 2) * kPanelBytes +
           (within ^ (step & 3) * 32);
  }
};

// A number for each column, ordered so that a thread's four of a block are one load.
template <int kColumns>
struct alignas(16) Vector {
  float entries[kColumns];

  __device__ __forceinline__ float& operator[](int column) {
    return entries[(column & ~14) | (column & 6) << 1 | (column & 8) >> 2];
  }
  // `column` is even.
  __device__ __forceinline__ void put_pair(int column, float first, float second) {
    *reinterpret_cast<float2*>(&(*this)[column]) = make_float2(first, second);
  }
  [[nodiscard]] __device__ __forceinline__ float4 of_block(int block, const Lane& lane) const {
    return reinterpret_cast<const float4*>(entries)[4 * block + (lane.index & 3)];
  }
};

using TokenVector = Vector<kChunk>;

// The one of a block's four column numbers that belongs to its element `e`.
__device__ __forceinline__ float of_element(const float4& columns, int e) {
  if (e % 8 < 4) {
    return e % 2 == 0 ? columns.x : columns.y;
  }
  return e % 2 == 0 ? columns.z : columns.w;
}

// Each warpgroup has a barrier of its own. Barrier 0 is the whole block's.
__device__ __forceinline__ int group_barrier() { return 1 + (ptx::thread_index() >> 7); }

__device__ __forceinline__ void sync_group() { ptx::sync_threads(group_barrier(), kGroupThreads); }

template <typename Element>
__device__ __forceinline__ void pack_block(uint32_t (&fragment)[4], const float* block) {
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    fragment[pair] = pack<Element>(block[2 * pair], block[2 * pair + 1]);
  }
}

template <typename Element, int kCount>
__device__ __forceinline__ void pack_blocks(uint32_t (&fragments)[kCount][4],
                                            const float (&blocks)[8 * kCount]) {
#pragma unroll
  for (int block = 0; block < kCount; ++block) {
    pack_block<Element>(fragments[block], blocks + 8 * block);
  }
}

template <int kCount>
__device__ __forceinline__ void scale_all(float (&entries)[kCount], float factor) {
#pragma unroll
  for (int e = 0; e < kCount; ++e) {
    entries[e] *= factor;
  }
}

// Multiplies each column of a row of blocks by its entry in `vector`, from block `first` on.
template <int kCount, int kColumns>
__device__ __forceinline__ void scale_columns(float (&blocks)[kCount],
                                              const Vector<kColumns>& vector, const Lane& lane,
                                              int first = 0) {
#pragma unroll
  for (int block = 0; block < kCount / 8; ++block) {
    const float4 factors = vector.of_block(first + block, lane);
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      blocks[8 * block + e] *= of_element(factors, e);
    }
  }
}

// block += a b, where b's registers are those of ptx::load_matrices<kTransposed>. So b is the block
// as stored if kTransposed, and its transpose otherwise.
template <typename Element, bool kTransposed>
__device__ __forceinline__ void multiply_block(float* block, const uint32_t (&a)[4],
                                               const uint32_t (&b)[4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    ptx::mma_16x8x16<Element>(*reinterpret_cast<float(*)[4]>(block + 4 * half), a,
                              b[kTransposed ? 2 * half : half],
                              b[kTransposed ? 2 * half + 1 : half + 2]);
  }
}

__device__ __forceinline__ uint32_t multiply_bf16(uint32_t left, uint32_t right) {
  return pair_bits(__hmul2(as_pair<Bf16>(left), as_pair<Bf16>(right)));
}

// Watches fp16 pairs for infinities and NaNs, which alone survive a product with zero.
class FiniteWatch {
 public:
  __device__ __forceinline__ void see(const uint32_t (&fragment)[4]) {
#pragma unroll
    for (const uint32_t pair : fragment) {
      sum_ = pair_bits(__hfma2(as_pair<Half>(pair), as_pair<Half>(0), as_pair<Half>(sum_)));
    }
  }
  [[nodiscard]] __device__ __forceinline__ bool tripped() const {
    return (sum_ & 0x7fff7fffU) != 0;
  }

 private:
  uint32_t sum_ = 0;
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
