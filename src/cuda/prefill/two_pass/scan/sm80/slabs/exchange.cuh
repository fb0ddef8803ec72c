// What the three roles of a slab scan share: two barriers a chunk, and the sums that cross them.
//
//     slab warps                   solving warps                output warps
//     K S, over their keys
//     ------------------------------ sync_stored ------------------------------
//     Q S, over their keys         U = T (w V - erase K S)      the last chunk's O
//     ------------------------------ sync_solved ------------------------------
//     S = decay S + K^T carry U    get the next T and V ready   take Q S and U
//
// No two warps need the same inputs, so each loads its own, a chunk ahead.
#pragma once

#include "cuda/prefill/two_pass/scan/chunk_steps.cuh"
#include "cuda/prefill/two_pass/scan/sm80/producer.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/math.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

// True, for every warp, if one of them finds that the chunk needs the token loop.
__device__ __forceinline__ bool sync_stored(bool needs_token_loop = false) {
  return ptx::sync_roles_any(needs_token_loop);
}
__device__ __forceinline__ void sync_solved() { ptx::sync_roles(); }

// A warp's TokenSums in shared memory. Each lane of another warp reads its namesake's entries.
struct SharedSums {
  float4 tiles[kTokenTiles][32];
  float2 up[32];  // what restores a lane's two columns, if its operands were scaled

  __device__ __forceinline__ void store(const TokenSums& sums) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const auto& four = sums.half_block(tile);
      tiles[tile][lane_index()] = {four[0], four[1], four[2], four[3]};
    }
  }

  [[nodiscard]] __device__ __forceinline__ TokenSums load() const {
    TokenSums sums;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      const float4 four = tiles[tile][lane_index()];
      sums[4 * tile] = four.x;
      sums[4 * tile + 1] = four.y;
      sums[4 * tile + 2] = four.z;
      sums[4 * tile + 3] = four.w;
    }
    return sums;
  }
};

// Picks the factor of an accumulator's entry.
__device__ __forceinline__ float of_column(float2 factors, int entry) {
  return entry % 4 < 2 ? factors.x : factors.y;
}

// A strip's updates or its slab of the state, as left operands.
template <typename Element>
struct Packed {
  LeftPlanes<Element> blocks[2];
  float2 up;

  Packed() = default;

  __device__ __forceinline__ explicit Packed(const Accumulator<2 * kBlock>& matrix) {
    const ColumnPacker<Element> packer(matrix);
    blocks[0] = packer.pack(matrix.block(0));
    blocks[1] = packer.pack(matrix.block(1));
    up = {packer.up(0), packer.up(2)};
  }

  __device__ __forceinline__ explicit Packed(const SharedSums& place)
      : up(kNeedsScaling<Element> ? place.up[lane_index()] : float2{1, 1}) {
#pragma unroll
    for (int tile = 0; tile < 2 * kPlanes<Element>; ++tile) {
      const float4 four = place.tiles[tile][lane_index()];
      uint32_t(&words)[4] = blocks[tile % 2].quarters[tile / 2];
      words[0] = __float_as_uint(four.x);
      words[1] = __float_as_uint(four.y);
      words[2] = __float_as_uint(four.z);
      words[3] = __float_as_uint(four.w);
    }
  }

  __device__ __forceinline__ void store(SharedSums& place) const {
#pragma unroll
    for (int tile = 0; tile < 2 * kPlanes<Element>; ++tile) {
      const uint32_t(&words)[4] = blocks[tile % 2].quarters[tile / 2];
      place.tiles[tile][lane_index()] = {__uint_as_float(words[0]), __uint_as_float(words[1]),
                                         __uint_as_float(words[2]), __uint_as_float(words[3])};
    }
    if constexpr (kNeedsScaling<Element>) {
      place.up[lane_index()] = up;
    }
  }
};

using SlabSums = SharedSums[kMostSlabs];

// Room for a strip's columns of a chunk's values, as a Tile.
struct alignas(16) StripRows {
  std::byte bytes[kChunk * (kStripColumns * sizeof(float) + kRowPadding)];
};

// One strip's. The strips' exchanges follow the resting state.
struct Exchange {
  SlabSums stored;  // K S
  SlabSums read;    // Q S
  SharedSums updates;
  SharedSums carried;  // carry U, as Packed

  // The next chunk's inputs, on their way to the solving and the output warp.
  ChunkRecord record;
  StripRows values;
  StripRows write_gates;

  static __device__ __forceinline__ Exchange& of(const ScanShape& shape, int strip) {
    return reinterpret_cast<Exchange*>(ptx::dynamic_shared() + shape.stage.partial_sums)[strip];
  }
};
static_assert(sizeof(Exchange) == kExchangeBytes);

// By the warp that will sum them.
__device__ __forceinline__ void zero_missing_slabs(const ScanShape& shape, SlabSums& parts) {
#pragma unroll 1
  for (int slab = shape.key_groups; slab < kMostSlabs; ++slab) {
    parts[slab].store({});
    parts[slab].up[lane_index()] = {};
  }
}

template <typename Element>
__device__ __forceinline__ TokenSums sum_slabs(const SlabSums& parts) {
  TokenSums sums;
#pragma unroll
  for (int slab = 0; slab < kMostSlabs; ++slab) {
    const TokenSums part = parts[slab].load();
    const float2 up = kNeedsScaling<Element> ? parts[slab].up[lane_index()] : float2{1, 1};
#pragma unroll
    for (int entry = 0; entry < TokenSums::kEntries; ++entry) {
      const float term = of_column(up, entry) * part[entry];
      sums[entry] = slab == 0 ? term : sums[entry] + term;
    }
  }
  return sums;
}

// One instruction, where the compiler would keep the parts of `start` apart and add them anew.
template <typename Value>
__device__ __forceinline__ Value& global_at(const void* start, int32_t index, int32_t stride) {
  const int64_t address =
      ptx::multiply_add_wide(index, stride, static_cast<int64_t>(__cvta_generic_to_global(start)));
  return *static_cast<Value*>(__cvta_global_to_generic(address));
}

// A lane's place in the rows of a run. Rows past the end repeat the last, so that no load needs a
// test: a record gives such tokens no update.
class RunRows {
 public:
  __device__ __forceinline__ RunRows(const Rows& rows, const ChunkRun& run, int byte)
      : data_(rows.data + byte),
        stride_(static_cast<int32_t>(rows.stride)),
        last_(run.end - run.begin - 1) {}

  template <typename Value>
  [[nodiscard]] __device__ __forceinline__ Value& at(int row, int byte = 0) const {
    return global_at<Value>(data_ + byte, min(row, last_), stride_);
  }

  [[nodiscard]] __device__ __forceinline__ bool has(int row) const { return row <= last_; }

 private:
  std::byte* data_;
  int32_t stride_;
  int32_t last_;
};

// Something that each chunk of a run has. The last repeats likewise.
template <typename Value>
class RunChunks {
 public:
  __device__ __forceinline__ RunChunks(const void* first, int32_t stride, const ChunkRun& run)
      : data_(first), stride_(stride), last_(run.chunks() - 1) {}

  __device__ __forceinline__ const Value& operator[](int chunk) const {
    return global_at<const Value>(data_, min(chunk, last_), stride_);
  }

 private:
  const void* data_;
  int32_t stride_;
  int32_t last_;
};

__device__ __forceinline__ RunChunks<ChunkRecord> records_of(const Problem& problem,
                                                             const ScanShape& shape,
                                                             const ChunkRun& run) {
  return {run.records, problem.value_heads * shape.record_bytes(), run};
}

// Number `index` of the tokens of a chunk that a lane has in TokenSums.
__device__ __forceinline__ int own_token(int index) {
  return index / 2 * 8 + index % 2 + 2 * quad_lane();
}
inline constexpr int kOwnTokens = 2 * kTokenTiles;

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
