// The plan of the two-pass prefill: its workspace, and the shape of the blocks that scan it.
// docs/ampere.md explains the design.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"
#include "plan/prefill_two_pass_pieces.hpp"
#include "plan/tile_sizes.hpp"

namespace deltarule::detail {
struct Chip;
}  // namespace deltarule::detail

namespace deltarule::detail::gpu::prefill::two_pass {

inline constexpr int kChunk = 32;         // tokens
inline constexpr int kStripColumns = 16;  // value columns of the state that one warp holds
inline constexpr int kProducerWarps = 4;
inline constexpr int kSharingWarps = 8;  // the most of a block whose warps share strips
inline constexpr int kMaxStages = 4;
inline constexpr int kMaxSharedBytes = 99 * 1024;  // what every chip from sm_80 on can give a block
inline constexpr int kRowPadding = 16;             // bytes, against bank conflicts
inline constexpr int kGroupKeys = 128;             // of each warp, where several share a strip
inline constexpr int kSlabKeys = 32;  // decayed rows are made, and padded, this many keys at a time
inline constexpr int kTokenVectors = 4;  // that the token loop keeps beside the state
inline constexpr int kPrepareWarps = 4;
inline constexpr int kScalarSlabWidth =
    128;  // bytes of each row that a scalar Gram takes at a time

// Of a multiprocessor. Registers set the limit.
constexpr int resident_prepare_warps(bool per_channel) { return per_channel ? 8 : 16; }

// The slab scan.
inline constexpr int kMostSlabs = 4;
inline constexpr int kExchangeBytes = 33808;  // that the warps of one strip share

// A summary is a scan of the state [0, I], which ends as [N, M]. M starts on a strip of its own.
inline constexpr int kMostCutKeys = 128;
DELTARULE_SHARED int32_t transition_column(const Problem& problem) {
  return ceil_div(problem.value_dim, kStripColumns) * kStripColumns;
}

// The wgmma scan.
inline constexpr int kGroupStrips = 4;  // of a warpgroup
inline constexpr int kMostGroups = 2;
inline constexpr int kTmaWarps = 2;
inline constexpr int kPanelKeys = kPanelColumns;
inline constexpr int kPanelBytes = kChunk * kPanelRowBytes;
inline constexpr int kStageHeadBytes = 128;  // barriers, before the record

// Registers set the limit. A key row has `panels`, counting both planes of an fp32 one.
constexpr int most_groups(int panels) { return panels <= 2 ? kMostGroups : 1; }

inline constexpr int kTriangleBlocks = 10;

// A lower-triangular kChunk x kChunk matrix, as its row-major 8x8 blocks, row by row.
struct alignas(16) Triangle {
  float blocks[kTriangleBlocks][64];
};

// All that the scan needs to know of one chunk and head, beside its rows. In memory it is followed
// by the decay of each key channel over the whole chunk.
struct alignas(16) ChunkRecord {
  Triangle solve;       // T: residuals to updates
  Triangle attention;   // P: updates to outputs
  float erase[kChunk];  // scales k^T S
  float read[kChunk];   // scales q^T S
  float carry[kChunk];  // scales an update on its way into the next state
  float reach[kChunk];  // |k|: bounds what an update adds to any entry of the state
  int32_t grows;        // some log decay is positive
  int32_t padding[3];
};

// A chunk's fp32 rows over one slab of keys, scaled and split into two fp16 planes.
struct alignas(16) SplitSlab {
  uint32_t planes[2][kChunk / 8][32][4];  // [plane, eight rows, lane]: a lane has eight keys
  float up[32];                           // undoes the scale, for each lane
};

// The rows of one chunk. An unused entry has no length.
struct alignas(16) ChunkRows {
  int64_t batch;
  int32_t first_row;
  int32_t length;
};

// Offsets in one stage of a scan block's shared memory, which starts with the record.
struct StageLayout {
  int32_t erasing_keys = 0;
  int32_t queries = 0;
  int32_t writing_keys = 0;
  int32_t values = 0;
  int32_t write_gates = 0;
  int32_t partial_sums = 0;
  int32_t value_bytes = 0;  // of a row
  int32_t write_gate_bytes = 0;
  int32_t bytes = 0;
};

// Of a block whose warps hold whole strips. Registers set the limit, and for fp32 shared memory.
constexpr int most_strips(int warp_keys, bool is_float) {
  return is_float || warp_keys == 64 || warp_keys == 256 ? 4 : 8;
}

struct ScanShape {
  bool wgmma = false;
  bool slabs = false;        // a warp holds kSlabKeys keys of all the block's strips
  bool summarises = false;   // it has no queries or outputs, and its state is [K, V + K]
  bool splits_rows = false;  // fp32 keys and queries reach it as fp16 planes, in the workspace
  int32_t warp_keys = 0;     // key rows of the state that a warp holds
  int32_t key_groups = 1;    // warps that share a strip
  int32_t strips = 0;        // of a block
  int32_t slices = 0;        // blocks that share a head
  int32_t stages = 0;
  int32_t shared_bytes = 0;
  StageLayout stage;

  [[nodiscard]] DELTARULE_SHARED int32_t keys() const { return warp_keys * key_groups; }
  [[nodiscard]] DELTARULE_SHARED int32_t columns() const { return strips * kStripColumns; }
  [[nodiscard]] DELTARULE_SHARED int32_t state_warps() const { return strips * key_groups; }
  [[nodiscard]] int32_t warps() const {
    if (slabs) {
      return key_groups + 2 * strips;
    }
    const int32_t producers = key_groups > 1 ? 0 : kProducerWarps;
    return state_warps() + (wgmma ? kTmaWarps : producers);
  }
  [[nodiscard]] DELTARULE_SHARED int32_t record_bytes() const {
    return static_cast<int32_t>(sizeof(ChunkRecord) + keys() * sizeof(float));
  }
};

// Sequences may be cut if the model has any capacity.
struct CutPlan {
  PieceModel model;
  ScanShape summary;
  int32_t ways = 1;  // of every sequence, unless the plan is indexed

  [[nodiscard]] bool may_cut() const { return model.capacity > 0; }
};

struct Plan {
  size_t workspace_bytes = 0;
  ScanShape scan;
  CutPlan cuts;

  // Chunks depend on index data, so a kernel lists them first.
  bool indexed = false;
  int64_t chunks = 0;  // an upper bound if indexed

  int32_t siblings = 1;  // value heads whose records one warp makes from the same products
  int32_t team = 1;  // warps that share those products. If several, each takes at most one sibling

  // Offsets in the workspace, which starts with the records.
  size_t chunk_table = 0;
  size_t first_chunks = 0;
  size_t operands = 0;  // decayed or split rows: three or two of [head, row, operand_keys]
  size_t operand_bytes = 0;
  int32_t operand_keys = 0;
  int32_t chunk_slabs = 0;  // if not zero, each chunk has this many SplitSlabs there instead
  size_t piece_table = 0;
  size_t summaries = 0;
  size_t starts = 0;
};

// The two fp32 states that each cut piece has, with no memory behind them.
StateView summary_view(const Problem& problem, const CutPlan& cuts);
StateView start_view(const Problem& problem, const CutPlan& cuts);

bool accepts(const Problem& problem, const Chip& chip);
// `hopper` allows the wgmma scan.
Plan make_plan(const Problem& problem, const Chip& chip, bool hopper);

}  // namespace deltarule::detail::gpu::prefill::two_pass
