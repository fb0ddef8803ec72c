// The fused prefill's model of its own time. The host uses it to choose the block shape and to
// reserve workspace; the device uses it again, with the real lengths, to split the sequences.
#pragma once

#include <cstdint>

#include "core/views.hpp"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

inline constexpr int kChunk = 64;     // tokens
inline constexpr int kHeadDim = 128;  // keys, and value columns of a cluster; zeros pad fewer
inline constexpr int kGroupColumns = 64;

// One thread of the scheduling block takes each sequence; larger batches run in their own order.
inline constexpr int kMostOrderedSequences = 1024;
inline constexpr int kMostBlocks = 254;
inline constexpr int kMostPieces = 128;
inline constexpr int kFewestPieceChunks = 4;

// An item is one block's share of a segment: one head, and 64 or 128 of its value columns.
struct PassCost {
  int32_t items_per_segment = 0;
  float chunk_us = 0;
  float item_us = 0;  // moving its state in and out
  // A worker is this many blocks, which run neighbouring items in step and so share their keys in
  // L2.
  int32_t worker_blocks = 0;
};

struct CostModel {
  int32_t blocks = 0;
  int32_t boundary_capacity = 0;  // segments of split sequences that the workspace can hold
  // For blocks of half a head, and of a whole one. A shape that is not launched has no items.
  PassCost outputs[2];
  PassCost summaries;         // without windows, since the gates are not known yet
  float silent_chunk_us = 0;  // in a block of half a head
};

// What results from cutting every sequence into equal segments of at most `limit` chunks.
struct Cut {
  int32_t limit = 0;
  int32_t most_pieces = 1;
  int32_t segments = 0;  // at first, the sequences
  int64_t chunks = 0;
  int32_t summaries = 0;
  int32_t boundaries = 0;

  // For sequences that are counted already.
  DELTARULE_SHARED void split(int32_t sequence_chunks, int32_t copies = 1) {
    const auto cuts = static_cast<int32_t>(static_cast<uint32_t>(sequence_chunks - 1) /
                                           static_cast<uint32_t>(limit));
    summaries += cuts * copies;
    segments += cuts * copies;
    boundaries += cuts > 0 ? (cuts + 1) * copies : 0;
    most_pieces = cuts < most_pieces ? most_pieces : cuts + 1;
  }
};

DELTARULE_SHARED float waves_us(const PassCost& pass, int32_t segments, int32_t chunks,
                                int32_t blocks) {
  const auto waves = ceil_div<uint32_t>(segments * pass.items_per_segment, blocks);
  return static_cast<float>(waves) * (static_cast<float>(chunks) * pass.chunk_us + pass.item_us);
}

// Under Stream-K, every block gets an equal range of chunks, by passing the state of one item to
// another block. The workers then read rows that lie far apart, which memory serves more slowly.
DELTARULE_SHARED float stream_k_us(const PassCost& pass, const Cut& cut, int32_t blocks) {
  constexpr float kScattering = 1.05F;
  const float all = static_cast<float>(cut.chunks) * pass.chunk_us +
                    static_cast<float>(cut.segments) * pass.item_us;
  const float mean =
      kScattering * all * static_cast<float>(pass.items_per_segment) / static_cast<float>(blocks);
  const float longest = static_cast<float>(cut.limit) * pass.chunk_us;
  return (longest > mean ? longest : mean) + pass.item_us;
}

DELTARULE_SHARED bool prefers_waves(const PassCost& pass, const Cut& cut, int32_t blocks) {
  return waves_us(pass, cut.segments, cut.limit, blocks) <= stream_k_us(pass, cut, blocks);
}

// Infinite for a shape that is not launched, or a cut that the workspace cannot hold or whose
// segments are too short.
DELTARULE_SHARED float predicted_us(const CostModel& model, int32_t halves, const Cut& cut) {
  constexpr float kExtraLaunchesUs = 18;
  constexpr float kCombineStepUs = 1.8F;
  const PassCost& pass = model.outputs[halves - 1];
  if (pass.items_per_segment == 0) {
    return __builtin_huge_valf();
  }
  const float in_waves = waves_us(pass, cut.segments, cut.limit, model.blocks);
  const float in_stream_k = stream_k_us(pass, cut, model.blocks);
  const float outputs = in_waves < in_stream_k ? in_waves : in_stream_k;
  if (cut.summaries == 0) {
    return outputs;
  }
  if (cut.boundaries > model.boundary_capacity || cut.limit < kFewestPieceChunks) {
    return __builtin_huge_valf();
  }
  return outputs + waves_us(model.summaries, cut.summaries, cut.limit, model.blocks) +
         kExtraLaunchesUs + kCombineStepUs * static_cast<float>(cut.most_pieces - 1);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
