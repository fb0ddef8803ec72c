// What the roles of Hopper's kernel for scalar gates share. Its unit of work is a stretch of two
// chunks and 128 value channels of one value head. The gradients' formulas hold for any number of
// tokens, and two chunks halve the states that pass through memory, which is what limits the speed.
#pragma once

#include "cuda/backward/sm90/panels.cuh"

namespace deltarule::detail::gpu::backward::sm90 {

inline constexpr int kStretchChunks = 2;
inline constexpr int kStretch = kStretchChunks * kChunk;
inline constexpr int kProductWarps = kStretchChunks * kChunkBlocks;
inline constexpr int kDotWarps = 2;

// In the order of StretchMemory's.
enum StretchTile : uint8_t {
  kQueryTile,
  kKeyTile,
  kDOutTile,
  kUpdateTile,
  kDValueTile,
  kTileCount
};

struct StretchMaps {
  RowMap tiles[kTileCount];
  RowMap gradients[2];  // of the first two
};

struct StretchTiles {
  alignas(1024) std::byte bytes[kStretchChunks * kTileBytes];

  __device__ __forceinline__ ChunkTile operator[](int chunk) {
    return {{bytes + chunk * kTileBytes}};
  }
};

// These three of a TokenGates.
struct TokenScales {
  float query_norm[kChunk];
  float key_norm[kChunk];
  float log2_decay[kChunk];
};

// There is room for one of everything, so each buffer is given back as soon as it is read.
struct StretchMemory {
  StretchTiles query, key;  // and then their gradients
  StretchTiles d_out, update, d_value;
  std::byte state[kTileStateBytes];
  std::byte adjoint[kTileStateBytes];
  TokenScales scales[kStretchChunks];

  alignas(16) float running[kStretch];  // the gradient of the running log decay
  float written[kStretch];              // dv . U
  float leaving[kProductWarps];  // for each warp, k . what its gradient owes to later stretches
  float carried[kDotWarps];      // the parts of S . dS

  FullEmpty key_barriers, d_out_barriers, update_barriers, state_barriers, adjoint_barriers;
  // These come free with the key and the update, and are needed later.
  ptx::Mbarrier query_full, d_value_full;
  FullEmpty dots_barriers;  // for the four arrays of floats
};
static_assert(sizeof(StretchMemory) <= kHopperSharedBytes);

// One stretch of one q/k head.
struct Item {
  int stretch;
  int key_head;
  Chunk first;
  int second_rows;

  [[nodiscard]] __device__ __forceinline__ Chunk chunk(int index) const {
    return index == 0 ? first : Chunk{first.batch, first.first_row + first.rows, second_rows};
  }
};

// Calls body(item) for each of this block's, from the last, which the scans have left in L2. Rounds
// go back and forth over the blocks, so a packed batch's short items fall to those with one more.
template <typename Body>
__device__ __forceinline__ void for_each_item(const Work& work, const Body& body) {
  const bool packed = work.problem.cu_seqlens.present();
  const auto heads = static_cast<uint32_t>(work.problem.qk_heads);
  const auto stretches = static_cast<uint32_t>(work.plan.chunk_slots) / kStretchChunks;
#pragma unroll 1
  for (uint32_t round = 0;; ++round) {
    const uint32_t index =
        round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    const uint32_t place = index / heads;
    if (place >= stretches) {
      return;
    }
    const int stretch =
        packed ? work.plan.stretch_order()[place] : static_cast<int>(stretches - 1 - place);
    if (stretch < 0) {
      return;
    }
    const Chunk first = find_chunk(work, kStretchChunks * stretch);
    const int second_rows =
        packed ? work.plan.chunks[kStretchChunks * stretch + 1].rows
               : min(kChunk, static_cast<int>(work.problem.tokens) - first.first_row - first.rows);
    body(Item{stretch, static_cast<int>(index % heads), first, second_rows});
  }
}

// Calls body(value head, span) for each unit of an item.
template <typename Body>
__device__ __forceinline__ void for_each_unit(const Work& work, const Item& item,
                                              const Body& body) {
#pragma unroll 1
  for (int sibling = 0; sibling * work.plan.spans < work.plan.item_units; ++sibling) {
#pragma unroll 1
    for (int span = 0; span < work.plan.spans; ++span) {
      body(sibling_head(work.problem.q, item.key_head, sibling), span);
    }
  }
}

}  // namespace deltarule::detail::gpu::backward::sm90
