#include "plan/prefill_two_pass_shapes.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "plan/alignment.hpp"
#include "plan/plan.hpp"

namespace deltarule::detail::gpu::prefill::two_pass {
namespace {

StageLayout lay_out_stage(const Problem& problem, const ScanShape& shape) {
  StageLayout stage;
  stage.bytes = shape.record_bytes();
  const auto reserve = [&stage](int32_t bytes) {
    stage.bytes += bytes;
    return stage.bytes - bytes;
  };
  const int32_t element = element_bytes(problem.q.dtype);
  const int32_t key_tile = kChunk * (shape.keys() * element + kRowPadding);
  stage.erasing_keys = stage.queries = stage.writing_keys = reserve(key_tile);
  if (shape.key_groups > 1) {
    // One tile of such rows is all that fits: the operands take turns in it.
    stage.partial_sums = reserve(shape.state_warps() * kChunk * kStripColumns * kFloatBytes);
  } else {
    if (!shape.summarises) {
      stage.queries = reserve(key_tile);
    }
    if (problem.variant != Variant::kScalar) {
      stage.writing_keys = reserve(key_tile);
    }
  }
  stage.value_bytes = shape.columns() * element;
  stage.values = reserve(kChunk * (stage.value_bytes + kRowPadding));
  if (problem.w.present()) {
    stage.write_gate_bytes = shape.columns() * element_bytes(problem.w.dtype);
    stage.write_gates = reserve(kChunk * (stage.write_gate_bytes + kRowPadding));
  }
  return stage;
}

// Between runs of chunks the state rests in the stages' place.
int32_t resting_bytes(const Problem& problem, const ScanShape& shape) {
  const bool key_major = shape.summarises || problem.state_layout == DELTARULE_STATE_KV;
  const int32_t rows = key_major ? shape.keys() : shape.columns();
  return shape.keys() * (shape.columns() + kTokenVectors) * kFloatBytes + rows * kRowPadding;
}

int64_t scan_blocks(const Problem& problem, const ScanShape& shape) {
  return problem.sequences * problem.value_heads * shape.slices;
}

// The busiest multiprocessor's time for a chunk, in strips. Each block copies the keys and queries
// anew, and waits for them if it has one stage.
double scan_cost(const Problem& problem, const ScanShape& shape, int32_t multiprocessors) {
  const double copying = shape.stages > 1 ? 1.5 : 6.0;
  const int64_t rounds = ceil_div<int64_t>(scan_blocks(problem, shape), multiprocessors);
  return static_cast<double>(rounds) * (shape.strips + copying);
}

ScanShape plan_scan(const Problem& problem, const Chip& chip) {
  // A block falls back to the token loop as one, so under a state limit its width shows in the
  // bits.
  const bool fixed_width = problem.invariant && problem.state_limit > 0;
  const ScanShape keys = split_keys(problem);
  ScanShape best =
      with_strips(problem, keys.key_groups > 1 ? ceil_div(kProducerWarps, keys.key_groups) : 1);
  const int32_t widest =
      std::min(ceil_div(problem.value_dim, kStripColumns),
               keys.key_groups > 1 ? kSharingWarps / keys.key_groups
                                   : most_strips(keys.warp_keys, problem.q.dtype == DELTARULE_F32));
  for (int32_t strips = best.strips + 1; strips <= widest; ++strips) {
    const ScanShape shape = with_strips(problem, strips);
    if (shape.shared_bytes <= kMaxSharedBytes &&
        (fixed_width || scan_cost(problem, shape, chip.multiprocessors) <
                            scan_cost(problem, best, chip.multiprocessors))) {
      best = shape;
    }
  }
  return best;
}

// The slab scan moves rows in aligned pieces of `unit` elements, and takes strides as 32 bits.
bool moves_in_pieces(const TokenView& view, int unit) {
  constexpr int64_t kStrideLimit = int64_t{1} << 29;
  return !view.present() ||
         (view.per_channel && is_aligned(view.data, unit * element_bytes(view.dtype)) &&
          (view.batch_stride | view.token_stride | view.head_stride) % unit == 0 &&
          std::abs(view.token_stride) < kStrideLimit);
}

int32_t key_panels(const ScanShape& shape) {
  return (shape.splits_rows ? 2 : 1) * shape.keys() / kPanelKeys;
}

StageLayout lay_out_panels(const Problem& problem, const ScanShape& shape) {
  constexpr int kSwizzleBytes = 1024;
  const int32_t key_tile = key_panels(shape) * kPanelBytes;
  StageLayout stage;
  stage.erasing_keys = round_up(kStageHeadBytes + shape.record_bytes(), kSwizzleBytes);
  stage.queries = stage.erasing_keys + key_tile;
  stage.writing_keys =
      problem.variant == Variant::kScalar ? stage.erasing_keys : stage.queries + key_tile;
  stage.values = std::max(stage.queries, stage.writing_keys) + key_tile;
  stage.value_bytes = shape.columns() * element_bytes(problem.v.dtype);
  stage.write_gates = stage.values + kChunk * stage.value_bytes;
  stage.write_gate_bytes =
      problem.w.present() ? shape.columns() * element_bytes(problem.w.dtype) : 0;
  stage.bytes = stage.write_gates + kChunk * stage.write_gate_bytes;
  return stage;
}

// A warpgroup is fastest alone on its multiprocessor. Where there are too many for that, two share
// a block and its keys, or else two blocks share the shared memory.
ScanShape plan_wgmma_scan(const Problem& problem, const Chip& chip) {
  constexpr int kMostStages = 8;
  constexpr int kReservedBytes = 1024;  // of each block, by the driver
  const int32_t groups = ceil_div(problem.value_dim, kGroupStrips * kStripColumns);
  const bool crowded = problem.sequences * problem.value_heads * groups > chip.multiprocessors;
  ScanShape shape;
  shape.wgmma = true;
  shape.splits_rows = problem.q.dtype == DELTARULE_F32;
  shape.warp_keys =
      static_cast<int32_t>(std::bit_ceil<uint32_t>(std::max(problem.key_dim, kPanelKeys)));
  const bool doubles = crowded && most_groups(key_panels(shape)) > 1;
  // An fp32 block votes on the state limit as one warpgroup.
  const bool paired = doubles && groups % 2 == 0 && !shape.splits_rows;
  shape.strips = (paired ? 2 : 1) * kGroupStrips;
  shape.slices = ceil_div(problem.value_dim, shape.columns());
  shape.stage = lay_out_panels(problem, shape);
  const bool shares = doubles && !paired;
  const int32_t room = shares ? (chip.shared_bytes - kReservedBytes) / 2 : chip.shared_bytes;
  shape.stages = std::min(room / shape.stage.bytes, kMostStages);
  shape.shared_bytes = shape.stages * shape.stage.bytes;
  return shape;
}

// Slabs take a chunk sooner than whole strips, but a multiprocessor holds only two strips of them.
// In fp32, whole strips are slower still: they split their own rows, and per-channel gates leave
// them room for one stage.
bool prefers_slabs(const Problem& problem, const Chip& chip, bool wgmma) {
  const int64_t waves =
      ceil_div<int64_t>(scan_blocks(problem, with_slabs(problem, 2)), chip.multiprocessors);
  if (problem.q.dtype != DELTARULE_F32) {
    return !wgmma && waves <= 1;
  }
  // A short chunk's slabs take as much workspace as a full one's.
  const bool fills_chunks = chunk_bound(problem) * kChunk <= 2 * problem.batch * problem.tokens;
  return waves <= (wgmma ? 1 : 2) || (problem.variant != Variant::kScalar && fills_chunks);
}

}  // namespace

bool is_indexed(const Problem& problem) {
  return problem.cu_seqlens.present() || problem.checkpoints.present();
}

// A sequence's end and each of its checkpoints may cut a chunk short.
int64_t chunk_bound(const Problem& problem) {
  if (!is_indexed(problem)) {
    return problem.sequences * ceil_div<int64_t>(problem.tokens, kChunk);
  }
  return problem.batch * problem.tokens / kChunk +
         problem.sequences * (int64_t{1} + problem.checkpoint_slots.columns);
}

// Depends on K and the type alone, since it sets the order of the sums over keys.
ScanShape split_keys(const Problem& problem) {
  const bool narrow_type = problem.q.dtype != DELTARULE_F32;
  ScanShape shape;
  if (problem.key_dim <= 64) {
    shape.warp_keys = 64;
  } else if (narrow_type && problem.key_dim <= 96) {
    shape.warp_keys = 96;
  } else if (narrow_type && problem.key_dim > 128 && problem.key_dim <= 256) {
    shape.warp_keys = 256;
  } else {
    shape.warp_keys = kGroupKeys;
    shape.key_groups = ceil_div(problem.key_dim, kGroupKeys);
  }
  return shape;
}

ScanShape with_strips(const Problem& problem, int32_t strips, bool summarises) {
  ScanShape shape = split_keys(problem);
  shape.summarises = summarises;
  shape.strips = strips;
  const int32_t columns =
      summarises ? transition_column(problem) + problem.key_dim : problem.value_dim;
  shape.slices = ceil_div(columns, shape.columns());
  shape.stage = lay_out_stage(problem, shape);
  shape.stages =
      std::clamp(kMaxSharedBytes / shape.stage.bytes, 1, shape.key_groups > 1 ? 1 : kMaxStages);
  shape.shared_bytes = std::max(shape.stages * shape.stage.bytes, resting_bytes(problem, shape));
  return shape;
}

// It sums over keys in an order of its own, so invariant mode cannot choose it by the batch's size.
bool suits_slabs(const Problem& problem) {
  constexpr int32_t kMostHeads = 1 << 15;  // for a chunk's workspace to be such a stride
  const bool keys_load = problem.variant != Variant::kScalar || problem.q.dtype == DELTARULE_F32 ||
                         (moves_in_pieces(problem.q, 8) && moves_in_pieces(problem.k, 8));
  return !problem.invariant && problem.state_limit == 0 && problem.key_dim % kSlabKeys == 0 &&
         problem.key_dim <= kMostSlabs * kSlabKeys && problem.value_dim % 2 == 0 &&
         problem.value_heads <= kMostHeads && keys_load && moves_in_pieces(problem.v, 2) &&
         moves_in_pieces(problem.w, 2) && moves_in_pieces(problem.out, 2);
}

ScanShape with_slabs(const Problem& problem, int32_t strips) {
  ScanShape shape;
  shape.slabs = true;
  shape.warp_keys = kSlabKeys;
  shape.key_groups = problem.key_dim / kSlabKeys;
  shape.strips = strips;
  shape.slices = ceil_div(problem.value_dim, shape.columns());
  shape.stage.partial_sums = resting_bytes(problem, shape);
  shape.shared_bytes = shape.stage.partial_sums + strips * kExchangeBytes;
  return shape;
}

bool suits_wgmma(const Problem& problem) {
  constexpr int kUnit = 8;  // elements of 16 bytes
  const bool keys_load = problem.variant != Variant::kScalar ||
                         (loads_as_tiles(problem.q) && loads_as_tiles(problem.k));
  const bool has_kernel =
      problem.q.dtype == DELTARULE_F32
          ? problem.variant == Variant::kScalar && problem.key_dim <= 2 * kPanelKeys
          : problem.state_limit == 0 && problem.key_dim <= 4 * kPanelKeys;
  return has_kernel && problem.key_dim % kUnit == 0 && problem.value_dim % kUnit == 0 &&
         keys_load && loads_as_tiles(problem.v) && loads_as_tiles(problem.out) &&
         (!problem.w.present() || loads_as_tiles(problem.w)) &&
         moves_in_pairs(problem.initial_state) && moves_in_pairs(problem.final_state) &&
         moves_in_pairs(problem.checkpoints);
}

ScanShape choose_scan(const Problem& problem, const Chip& chip, bool hopper) {
  const bool wgmma = hopper && suits_wgmma(problem);
  if (suits_slabs(problem) && prefers_slabs(problem, chip, wgmma)) {
    const ScanShape narrow = with_slabs(problem, 1);
    return scan_blocks(problem, narrow) <= chip.multiprocessors ? narrow : with_slabs(problem, 2);
  }
  return wgmma ? plan_wgmma_scan(problem, chip) : plan_scan(problem, chip);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass
