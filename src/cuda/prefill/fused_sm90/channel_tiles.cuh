// What a stage holds under per-channel gates. The state then advances by one block of 16 tokens at
// a time, and every decay is measured within that block.
#pragma once

#include "cuda/ops/gates.cuh"
#include "cuda/prefill/fused_sm90/prepare/inverse.cuh"
#include "cuda/prefill/fused_sm90/scheduler/chunk.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// A block's tokens over one panel of the key channels. G is the running log decay. The first two
// members are one operand, and one copy moves them all.
struct Slab {
  Panel<kBlock> queries;        // Q exp(G)
  Panel<kBlock> erasers;        // K exp(G), with GDN-2's erase gates
  Panel<kBlock> keys;           // K exp(G_end - G)
  Vector<kPanelColumns> decay;  // exp(G_end)
};

using enum DiagonalBlock::Corner;
inline constexpr int kCorners = 3;

// A lane's two entries of a corner, in an accumulator's layout: those of T or of K K^T, and then
// those of P or of Q K^T.
struct alignas(16) CornerEntries {
  float2 update;
  float2 readout;
};

// The other half of the head leaves its part of the Gram matrices here first.
struct BlockSolution {
  CornerEntries corners[kCorners][32];
};

struct ChannelTiles {
  Slab slabs[kBlocks][2];
  ChunkPanel values[1];
  BlockSolution solutions[kBlocks];
};

// Where a chunk's first token has this panel's first channel.
struct alignas(16) ChunkRows {
  const std::byte* gates;
  const std::byte* keys;
  const std::byte* queries;
  const std::byte* erase_gates;
};

// A chunk that is about to be prepared, and its head's gate activation over this panel.
struct Upcoming {
  Chunk chunk;
  ChunkRows rows;
  int32_t gate_head;  // which these two are of
  FoldedGate gate;
  alignas(16) float biases[kPanelColumns];
  alignas(8) float betas[kChunk];
};

struct ChannelNotes {
  static constexpr int kAhead = 2;  // turns of the stage, by which its chunks are known

  Upcoming upcoming[kAhead + 1];  // in turn
  float2 other_squares[kChunk];   // of k and q, over the other panel
  float other_outputs[kChunk];    // the sums of their squares, over the other half of the head

  __device__ __forceinline__ Upcoming& of_turn(uint32_t turn) {
    return upcoming[turn % (kAhead + 1)];
  }
};

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
