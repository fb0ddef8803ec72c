// Where the two-pass prefill cuts long sequences into pieces that run side by side. The host
// chooses for a dense batch, and the device, with the same model, once it can see the lengths.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/views.hpp"

namespace deltarule::detail::gpu::prefill::two_pass {

inline constexpr int kMostWays = 32;  // that a sequence is cut; a lane tries each

// The chunks of a sequence that start in tokens [begin, end). A sequence's pieces are neighbours.
struct alignas(16) Piece {
  int32_t sequence = -1;  // of an unused entry
  int32_t begin = 0;
  int32_t end = 0;
  int32_t later = 0;  // pieces of its sequence

  [[nodiscard]] DELTARULE_SHARED bool is_whole() const { return begin == 0 && later == 0; }
};

// The fewest equal pieces of at most `most` chunks.
struct Cut {
  int32_t ways;
  int32_t chunks;  // of each but the last

  DELTARULE_SHARED Cut(int32_t all_chunks, int32_t most)
      : ways(std::max(ceil_div(all_chunks, most), 1)), chunks(ceil_div(all_chunks, ways)) {}
};

// What cutting a batch to pieces of at most `most` chunks gives.
struct Tally {
  int32_t chunks;
  int32_t cut_pieces;   // of the sequences that have several
  int32_t summaries;    // those with a later piece
  int32_t long_pieces;  // of which no two fit in the time of the longest

  DELTARULE_SHARED void add(int32_t sequences, int32_t chunks_each, int32_t most) {
    const Cut cut(chunks_each, most);
    chunks += sequences * chunks_each;
    cut_pieces += cut.ways > 1 ? sequences * cut.ways : 0;
    summaries += sequences * (cut.ways - 1);
    long_pieces += 2 * cut.chunks > most ? sequences * cut.ways : 0;
  }
};

struct PassCost {
  int32_t blocks = 0;  // of a piece
  float start_us = 0;  // of a block, and its end
  float step_us = 0;   // for a chunk, or in the chain for a piece
};

struct PieceModel {
  static constexpr float kIdleUs = 6;  // of the cut's kernels, when they find nothing to do

  int32_t multiprocessors = 0;
  int32_t capacity = 0;  // in cut pieces
  PassCost summary;
  PassCost chain;
  PassCost scan;

  [[nodiscard]] DELTARULE_SHARED float scan_us(const Tally& tally, int32_t most) const {
    const float packed = share(scan, tally.chunks) * scan.step_us;
    return std::max(waves_us(scan, tally.long_pieces, most), packed);
  }

  // Infinite if the pieces do not fit.
  [[nodiscard]] DELTARULE_SHARED float us(const Tally& tally, int32_t most, int32_t ways) const {
    if (tally.cut_pieces > capacity) {
      return __builtin_huge_valf();
    }
    const float steps = std::max(static_cast<float>(ways - 1), share(chain, tally.summaries));
    const float cutting =
        waves_us(summary, tally.summaries, most) + chain.start_us + steps * chain.step_us;
    return std::max(cutting, float{kIdleUs}) + scan_us(tally, most);
  }

 private:
  // A multiprocessor's share of so many steps of every block.
  [[nodiscard]] DELTARULE_SHARED float share(const PassCost& pass, int32_t steps) const {
    return static_cast<float>(steps) * static_cast<float>(pass.blocks) /
           static_cast<float>(multiprocessors);
  }

  [[nodiscard]] DELTARULE_SHARED float waves_us(const PassCost& pass, int32_t pieces,
                                                int32_t chunks) const {
    return static_cast<float>(ceil_div(pieces * pass.blocks, multiprocessors)) *
           (pass.start_us + static_cast<float>(chunks) * pass.step_us);
  }
};

}  // namespace deltarule::detail::gpu::prefill::two_pass
