// What a stage holds under per-channel gates. The state then advances by one block of 16 tokens at
// a time, and every decay is measured within that block.
#pragma once

#include "cuda/ops/gates.cuh"
#include "cuda/prefill/fused_sm90/prepare/inverse.cuh"
#include "cuda/prefill/fused_sm90/scheduler/chunk.cuh"
#include "cuda/tile/tf32.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kSlabColumns = 32;
inline constexpr int kSlabs = kHeadDim / kSlabColumns;
inline constexpr int kOwnSlabs = kPanelColumns / kSlabColumns;  // that each half of the head folds

// A block's rows, with the 64-byte swizzle. In a panel's, the rows of two neighbouring quads would
// meet in the same banks.
struct alignas(512) SlabRows {
  static constexpr int kRowBytes = 2 * kSlabColumns;

  uint4 units[2][32];

  // Eight neighbouring channels, of the quad's row in one half of the block.
  __device__ __forceinline__ uint4& own(int half, const Lane& lane) {
    return units[half][lane.index ^ lane.index >> 3];
  }
};

// A number for each of a slab's channels. Every quad of the state needs them all, and loading them
// would take a sixth of the shared memory's time. So the tensor cores spread them, as the sum of
// two TF32 numbers: each lane's pair is its part of the right operands for 16 channels each.
struct SlabFactors {
  float2 parts[32];

  __device__ __forceinline__ void put(int channel, float factor) {
    float* first = &parts[(channel & 7) * 4 + (channel >> 3 & 1)].x + (channel >> 4);
    const float high = truncate_to_tf32(rounding_to_tf32(factor));
    first[0] = high;
    first[4] = factor - high;
  }
};

// A block's tokens over 32 key channels. G is the running log decay. The first two members are one
// operand, and one copy moves them all.
struct Slab {
  SlabRows queries;   // Q exp(G)
  SlabRows erasers;   // K exp(G), with GDN-2's erase gates
  SlabRows keys;      // K exp(G_end - G)
  SlabFactors decay;  // exp(G_end)
};

using enum DiagonalBlock::Corner;
inline constexpr int kCorners = 3;

// The lower three 8x8 corners of a block, as each lane's two entries in an accumulator's layout.
using Corners = float2[kCorners][32];

union alignas(16) BlockSolution {
  // The other half of the head leaves its parts of K K^T and Q K^T here first.
  float4 grams[kCorners][32];
  struct {
    Corners update;   // the inverses of the two on the diagonal, and -A times the upper inverse
    Corners readout;  // P
  } solved;
};

struct BlockTiles {
  Slab slabs[kSlabs];
  BlockSolution solution;
};

struct ChannelTiles {
  ChunkPanel values[1];
  BlockTiles blocks[kBlocks];
};

// Where a chunk's first token has this panel's first channel.
struct alignas(16) ChunkRows {
  const std::byte* gates;
  const std::byte* keys;
  const std::byte* queries;
  const std::byte* betas;  // or GDN-2's erase gates
};

// A chunk that is about to be prepared, and its head's gate activation over this panel.
struct Upcoming {
  Chunk chunk;
  ChunkRows rows;
  int32_t gate_head;  // which these two are of
  FoldedGate gate;
  alignas(16) float biases[kPanelColumns];
};

struct ChannelNotes {
  static constexpr int kAhead = 2;          // turns of the stage, by which its chunks are known
  static constexpr int kKept = kAhead + 2;  // one warp may still be in the turn before

  TokenVector value_scale;       // beta, with the keys' norms
  Upcoming upcoming[kKept];      // in turn
  float2 other_squares[kChunk];  // of k and q, over the other panel
  float other_outputs[kChunk];   // the sums of their squares, over the other half of the head

  __device__ __forceinline__ Upcoming& of_turn(uint32_t turn) { return upcoming[turn % kKept]; }
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
