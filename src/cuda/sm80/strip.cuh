// Sixteen value columns of the state, which one warp holds transposed in fp32 accumulators, and the
// two large products on them. Fragment rows g and g + 8 are columns 2 g and 2 g + 1, so that a
// lane's values and outputs are neighbours in memory.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm80/resting_state.cuh"
#include "cuda/tile/tf32.cuh"

namespace deltarule::detail::sm80 {

inline constexpr int kTokenTiles = kChunk / 8;

// A chunk's tokens for one strip: element i of a tile is token 2 quad_lane() + i % 2 of its eight,
// and column 2 quad_index() + i / 2.
using TokenTiles = float[kTokenTiles][4];

// fp16 operands are scaled into range by a power of two for each column; other types have fp32's.
template <typename Element>
struct RangeGuard {
  float down[2] = {1, 1};
  float up[2] = {1, 1};

  template <int kTiles>
  __device__ __forceinline__ explicit RangeGuard(const float (&tiles)[kTiles][4]) {
    if constexpr (std::is_same_v<Element, Half>) {
      constexpr uint32_t kExponent = 0x7f800000U;
      constexpr uint32_t kInverseExponents = 0x7f000000U;  // those of x and 1 / x add up to this
      const float2 largest = largest_magnitudes(tiles);
#pragma unroll
      for (int column = 0; column < 2; ++column) {
        const float bound = fmaxf(quad_max(column == 0 ? largest.x : largest.y), 0x1p-100F);
        const uint32_t power = __float_as_uint(bound * 0x1p-14F) & kExponent;
        up[column] = __uint_as_float(power);
        down[column] = __uint_as_float(kInverseExponents - power);
      }
    }
  }

  // Two neighbouring accumulator tiles as a left operand.
  __device__ __forceinline__ void pack(const float (&first)[4], const float (&second)[4],
                                       uint32_t (&operand)[4]) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const float* pair = (index < 2 ? first : second) + 2 * (index % 2);
      operand[index] = gpu::pack<Element>(pair[0] * down[index % 2], pair[1] * down[index % 2]);
    }
  }

  // Of this lane's share of its two columns.
  template <int kTiles>
  static __device__ __forceinline__ float2 largest_magnitudes(const float (&tiles)[kTiles][4]) {
    float2 largest = {0, 0};
#pragma unroll
    for (const auto& tile : tiles) {
      largest.x = fmaxf(largest.x, fmaxf(fabsf(tile[0]), fabsf(tile[1])));
      largest.y = fmaxf(largest.y, fmaxf(fabsf(tile[2]), fabsf(tile[3])));
    }
    return largest;
  }
};

// kChunk rows in shared memory, from this warp's first key on.
struct KeyTile {
  const std::byte* data;
  int pitch;

  [[nodiscard]] __device__ __forceinline__ uint32_t address(int row, int byte) const {
    return ptx::shared_address(data) + row * pitch + byte;
  }
  __device__ __forceinline__ void load_floats(float (&x)[4], int row, int key) const {
    const float4 loaded =
        *reinterpret_cast<const float4*>(data + row * pitch + key * sizeof(float));
    x[0] = loaded.x;
    x[1] = loaded.y;
    x[2] = loaded.z;
    x[3] = loaded.w;
  }
};

template <typename Element, int kKeys>
struct Strip {
  static constexpr int kTiles = kKeys / 8;

  float tiles[kTiles][4];

  // fp32 rows have no ldmatrix; this order of keys lets both products read them 16 bytes at a time.
  static __device__ __forceinline__ int key_of(int tile, int element) {
    return kIsFloat<Element> ? 32 * (tile / 4) + 8 * quad_lane() + 4 * (element % 2) + tile % 4
                             : 8 * tile + 2 * quad_lane() + element % 2;
  }

  // Calls visit(register, resting entry) for each of this lane's entries.
  template <typename Visit>
  __device__ __forceinline__ void pair_with(const RestingState& state, int first_key,
                                            int first_column, Visit visit) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
#pragma unroll
      for (int element = 0; element < 4; ++element) {
        visit(tiles[tile][element], state.at(first_key + key_of(tile, element),
                                             first_column + 2 * quad_index() + element / 2));
      }
    }
  }

  // products[i] = rows[i] S
  template <int kCount>
  __device__ __forceinline__ void project(const KeyTile (&rows)[kCount],
                                          TokenTiles (&products)[kCount]) const {
#pragma unroll
    for (int index = 0; index < kCount * kTokenTiles * 4; ++index) {
      products[index / 4 / kTokenTiles][index / 4 % kTokenTiles][index % 4] = 0;
    }
    if constexpr (kIsFloat<Element>) {
      project_floats(rows, products);
    } else {
      project_halves(rows, products);
    }
  }

  // S = Diag(decays) S + keys^T updates
  __device__ __forceinline__ void update(const float* decays, const KeyTile& keys,
                                         const TokenTiles& updates) {
    if constexpr (kIsFloat<Element>) {
      update_floats(decays, keys, updates);
    } else {
      update_halves(decays, keys, updates);
    }
  }

 private:
  template <int kCount>
  __device__ __forceinline__ void project_halves(const KeyTile (&rows)[kCount],
                                                 TokenTiles (&products)[kCount]) const {
    const RangeGuard<Element> guard(tiles);
    const int lane_row = lane_index() % 8 + lane_index() / 16 * 8;
    const int lane_byte = lane_index() / 8 % 2 * 16;
#pragma unroll
    for (int tile = 0; tile < kTiles; tile += 2) {
      uint32_t state[4];
      guard.pack(tiles[tile], tiles[tile + 1], state);
#pragma unroll
      for (int index = 0; index < kCount * kTokenTiles; index += 2) {
        const int tokens = index % kTokenTiles;
        TokenTiles& product = products[index / kTokenTiles];
        uint32_t loaded[4];
        ptx::load_matrices(loaded, rows[index / kTokenTiles].address(8 * tokens + lane_row,
                                                                     16 * tile + lane_byte));
        ptx::mma_16x8x16<Element>(product[tokens], state, loaded[0], loaded[1]);
        ptx::mma_16x8x16<Element>(product[tokens + 1], state, loaded[2], loaded[3]);
      }
    }
#pragma unroll
    for (int index = 0; index < kCount * kTokenTiles * 4; ++index) {
      products[index / 4 / kTokenTiles][index / 4 % kTokenTiles][index % 4] *=
          guard.up[index % 4 / 2];
    }
  }

  template <int kCount>
  __device__ __forceinline__ void project_floats(const KeyTile (&rows)[kCount],
                                                 TokenTiles (&products)[kCount]) const {
#pragma unroll
    for (int first_tile = 0; first_tile < kTiles; first_tile += 4) {
#pragma unroll
      for (int operand = 0; operand < kCount; ++operand) {
        float loaded[kTokenTiles][2][4];
#pragma unroll
        for (int index = 0; index < 2 * kTokenTiles; ++index) {
          rows[operand].load_floats(loaded[index / 2][index % 2], index / 2 * 8 + quad_index(),
                                    key_of(first_tile, index % 2));
        }
#pragma unroll
        for (int tile = 0; tile < 4; ++tile) {
          const gpu::LeftOperand<true> state(tiles[first_tile + tile]);
#pragma unroll
          for (int tokens = 0; tokens < kTokenTiles; ++tokens) {
            multiply_add(products[operand][tokens], state,
                         {loaded[tokens][0][tile], loaded[tokens][1][tile]});
          }
        }
      }
    }
  }

  __device__ __forceinline__ void update_halves(const float* decays, const KeyTile& keys,
                                                const TokenTiles& updates) {
    const RangeGuard<Element> guard(updates);
    uint32_t packed[2][4];
    guard.pack(updates[0], updates[1], packed[0]);
    guard.pack(updates[2], updates[3], packed[1]);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float2 decay = *reinterpret_cast<const float2*>(decays + key_of(tile, 0));
      uint32_t loaded[4];
      ptx::load_matrices<true>(loaded, keys.address(lane_index(), 16 * tile));
      float(&entries)[4] = tiles[tile];
      float scaled_sum[4] = {};
#pragma unroll
      for (int element = 0; element < 4; ++element) {
        entries[element] *= element % 2 == 0 ? decay.x : decay.y;
      }
      constexpr bool kScaled = std::is_same_v<Element, Half>;
      float(&sum)[4] = kScaled ? scaled_sum : entries;
      ptx::mma_16x8x16<Element>(sum, packed[0], loaded[0], loaded[1]);
      ptx::mma_16x8x16<Element>(sum, packed[1], loaded[2], loaded[3]);
      if constexpr (kScaled) {
#pragma unroll
        for (int element = 0; element < 4; ++element) {
          entries[element] = fmaf(guard.up[element / 2], scaled_sum[element], entries[element]);
        }
      }
    }
  }

  // Tensor cores truncate their sums, which would shrink a long-lived state: add to it in fp32.
  __device__ __forceinline__ void update_floats(const float* decays, const KeyTile& keys,
                                                const TokenTiles& updates) {
    const KeyTile decay_row = {reinterpret_cast<const std::byte*>(decays), 0};
#pragma unroll
    for (int first_tile = 0; first_tile < kTiles; first_tile += 4) {
      float sums[4][4] = {};
#pragma unroll
      for (int tokens = 0; tokens < kTokenTiles; ++tokens) {
        const gpu::LeftOperand<true> update(updates[tokens]);
        float loaded[2][4];
#pragma unroll
        for (int parity = 0; parity < 2; ++parity) {
          keys.load_floats(loaded[parity], 8 * tokens + 2 * quad_lane() + parity,
                           8 * first_tile + 4 * quad_index());
        }
#pragma unroll
        for (int tile = 0; tile < 4; ++tile) {
          multiply_add(sums[tile], update, {loaded[0][tile], loaded[1][tile]});
        }
      }
      float decay[2][4];
      decay_row.load_floats(decay[0], 0, key_of(first_tile, 0));
      decay_row.load_floats(decay[1], 0, key_of(first_tile, 1));
#pragma unroll
      for (int index = 0; index < 16; ++index) {
        float& entry = tiles[first_tile + index / 4][index % 4];
        entry = fmaf(entry, decay[index % 2][index / 4], sums[index / 4][index % 4]);
      }
    }
  }
};

}  // namespace deltarule::detail::sm80
