// The warps of a slab scan that hold the state: kSlabKeys of its keys each, for all the block's
// columns. A lane has the slab's keys from 8 quad_lane() on, two in each tile, so that 16 bytes of
// a row are its part of the operands as they stand.
#pragma once

#include "cuda/prefill/two_pass/scan/sm80/slabs/exchange.cuh"
#include "cuda/prefill/two_pass/scan/sm80/strip.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

inline constexpr int kKeyTiles = kSlabKeys / 8;
inline constexpr int kOwnKeys = 2 * kKeyTiles;

// One slab of a chunk's rows: a tile of tokens by four tiles of keys, or the transpose.
template <typename Element>
struct HeldRows {
  RightPlanes<Element> tiles[kTokenTiles];
  float up = 1;

  __device__ __forceinline__ void set(int tile, int plane, uint4 words) {
    uint32_t(&quarters)[4] = tiles[tile].quarters[plane];
    quarters[0] = words.x;
    quarters[1] = words.y;
    quarters[2] = words.z;
    quarters[3] = words.w;
  }

  [[nodiscard]] __device__ __forceinline__ HeldRows transposed() const {
    static_assert(kKeyTiles == kTokenTiles);
    HeldRows result = *this;
#pragma unroll
    for (int index = 0; index < kPlanes<Element> * kKeyTiles * kTokenTiles; ++index) {
      const int plane = index / (kKeyTiles * kTokenTiles);
      const int keys = index / kTokenTiles % kKeyTiles;
      const int tokens = index % kTokenTiles;
      result.tiles[keys].quarters[plane][tokens] =
          ptx::transpose_matrix(tiles[tokens].quarters[plane][keys]);
    }
    return result;
  }
};

// Where a warp finds its slab of one operand: 16-bit rows are read where they lie.
template <typename Element>
class SlabSource {
 public:
  __device__ __forceinline__ SlabSource(const Problem& problem, const Workspace& workspace,
                                        const Slice& slice, const ChunkRun& run, KeyOperand operand)
      : rows_(slice.key_rows(workspace, operand, run.begin, problem.key_dim), run,
              (warp_index() * kSlabKeys + quad_lane() * kOwnKeys) * sizeof(Element)) {}

  [[nodiscard]] __device__ __forceinline__ HeldRows<Element> load(int chunk) const {
    HeldRows<Element> held;
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      held.set(tile, 0, rows_.at<uint4>(chunk * kChunk + 8 * tile + quad_index()));
    }
    return held;
  }

 private:
  RunRows rows_;
};

template <>
class SlabSource<float> {
 public:
  __device__ __forceinline__ SlabSource(const Problem& /*problem*/, const Workspace& workspace,
                                        const Slice& slice, const ChunkRun& run, KeyOperand operand)
      : slabs_(workspace.split_slabs(run.first_chunk, slice.head, operand) + warp_index(),
               workspace.chunk_slabs * int32_t{sizeof(SplitSlab)}, run) {}

  [[nodiscard]] __device__ __forceinline__ HeldRows<float> load(int chunk) const {
    const SplitSlab& slab = slabs_[chunk];
    HeldRows<float> held;
#pragma unroll
    for (int index = 0; index < 2 * kTokenTiles; ++index) {
      held.set(index / 2, index % 2,
               reinterpret_cast<const uint4&>(slab.planes[index % 2][index / 2][lane_index()]));
    }
    held.up = slab.up[lane_index()];
    return held;
  }

 private:
  RunChunks<SplitSlab> slabs_;
};

// Of a lane's keys, over a chunk.
struct alignas(16) OwnDecays {
  float keys[kOwnKeys];
};

template <typename Element, int kStrips>
class Slab {
 public:
  // Calls visit(entry here, entry at rest).
  template <typename Visit>
  __device__ __forceinline__ void pair_with(const RestingState& state, Visit visit) {
    const RestingState::Steps steps = state.steps();
    float* first = &state.at(warp_index() * kSlabKeys + quad_lane() * kOwnKeys, 2 * quad_index());
#pragma unroll
    for (int index = 0; index < kStrips * kEntries; ++index) {
      const int strip = index / kEntries;
      const int entry = index % kEntries;
      const int column = strip * kStripColumns + entry / 2 % 2;
      visit(held_[strip][entry], first[key_of(entry) * steps.key + column * steps.column]);
    }
  }

  // Makes the operands of the next projections.
  __device__ __forceinline__ void pack() {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      packed_[strip] = Packed<Element>(held_[strip]);
    }
  }

  // Stores this slab's part of rows S.
  __device__ __forceinline__ void project(const ScanShape& shape, const HeldRows<Element>& rows,
                                          SlabSums Exchange::*product) const {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Packed<Element>& state = packed_[strip];
      TokenSums sums = {};
#pragma unroll
      for (int index = 0; index < 2 * kTokenTiles; ++index) {
        const int step = index / kTokenTiles;
        const int tile = index % kTokenTiles;
        add_half_product<Element>(sums.half_block(tile), state.blocks[step], rows.tiles[tile],
                                  step);
      }
      SharedSums& part = (Exchange::of(shape, strip).*product)[warp_index()];
      part.store(sums);
      if constexpr (kNeedsScaling<Element>) {
        part.up[lane_index()] = {state.up.x * rows.up, state.up.y * rows.up};
      }
    }
  }

  __device__ __forceinline__ void decay(const OwnDecays& decays) {
#pragma unroll
    for (int index = 0; index < kStrips * kEntries; ++index) {
      held_[index / kEntries][index % kEntries] *= decays.keys[key_of(index % kEntries)];
    }
  }

  // S += K^T (carry U)
  __device__ __forceinline__ void add(const ScanShape& shape, const HeldRows<Element>& columns) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const Packed<Element> updates(Exchange::of(shape, strip).carried);
      // A sum apart also spares a long-lived fp32 state the tensor cores' truncation.
      Accumulator<kSlabKeys> scaled = {};
      Accumulator<kSlabKeys>& sums = kNeedsScaling<Element> ? scaled : held_[strip];
#pragma unroll
      for (int index = 0; index < 2 * kKeyTiles; ++index) {
        const int step = index / kKeyTiles;
        const int tile = index % kKeyTiles;
        add_half_product<Element>(sums.half_block(tile), updates.blocks[step], columns.tiles[tile],
                                  step);
      }
      if constexpr (kNeedsScaling<Element>) {
        const float2 up = {updates.up.x * columns.up, updates.up.y * columns.up};
#pragma unroll
        for (int entry = 0; entry < kEntries; ++entry) {
          held_[strip][entry] = fmaf(of_column(up, entry), scaled[entry], held_[strip][entry]);
        }
      }
    }
  }

 private:
  static constexpr int kEntries = Accumulator<kSlabKeys>::kEntries;

  // Among a lane's own.
  static constexpr int key_of(int entry) { return entry / 4 * 2 + entry % 2; }

  Accumulator<kSlabKeys> held_[kStrips];
  Packed<Element> packed_[kStrips];
};

// What a warp loads for a chunk. K S comes last in the loop, where one strip's packing overlaps the
// other's products, so its keys are those of the chunk after.
template <typename Element>
struct SlabInputs {
  HeldRows<Element> queries;
  HeldRows<Element> writing_keys;
  OwnDecays decays;
  HeldRows<Element> erasing_keys;
};

template <typename Element, int kStrips>
__device__ __forceinline__ int carry_slab(const Problem& problem, const Workspace& workspace,
                                          const Slice& slice, const ChunkRun& run) {
  // A 16-bit chunk takes little longer than a load from L2, so it needs a second set of inputs to
  // load a whole chunk ahead. In fp32, each input is replaced once it is used.
  constexpr int kSets = kIsFloat<Element> ? 1 : 2;
  const ScanShape& shape = workspace.scan;
  const SlabSource<Element> erasing(problem, workspace, slice, run, kErasingKeys);
  const SlabSource<Element> reading(problem, workspace, slice, run, kQueries);
  const SlabSource<Element> writing(problem, workspace, slice, run, workspace.last_operand());
  const RunChunks<ChunkRecord> records = records_of(problem, shape, run);
  const auto decays_of = [&records](int chunk) {
    return reinterpret_cast<const OwnDecays*>(&records[chunk] + 1)[4 * warp_index() + quad_lane()];
  };
  const HeldRows<Element> first_keys = erasing.load(0);
  SlabInputs<Element> inputs[kSets];
  inputs[kSets - 1].erasing_keys = first_keys;
  inputs[0] = {reading.load(0), writing.load(0), decays_of(0), erasing.load(1)};
  Slab<Element, kStrips> slab;
  slab.pair_with({problem, shape}, [](float& own, float& resting) { own = resting; });
  slab.pack();
  slab.project(shape, first_keys, &Exchange::stored);

  int chunk = 0;
  const auto step = [&](const SlabInputs<Element>& now, SlabInputs<Element>& next) {
    if (chunk == run.chunks() || sync_stored()) {
      return false;
    }
    ++chunk;
    HeldRows<Element> columns;
    if (kSets == 1 || workspace.writing_keys.present()) {
      columns = now.writing_keys.transposed();
      next.writing_keys = writing.load(chunk);
    } else {
      columns = next.erasing_keys.transposed();  // still this chunk's
    }
    next.erasing_keys = erasing.load(chunk + kSets - 1);
    const auto load_others = [&] {
      next.queries = reading.load(chunk);
      next.decays = decays_of(chunk);
    };
    if constexpr (kSets == 2) {
      load_others();
    }
    slab.project(shape, now.queries, &Exchange::read);  // Q S
    slab.decay(now.decays);
    if constexpr (kSets == 1) {
      load_others();
    }
    sync_solved();
    slab.add(shape, columns);  // S = decay S + K^T (carry U)
    slab.pack();
    slab.project(shape, now.erasing_keys, &Exchange::stored);
    return true;
  };
#pragma unroll 1
  while (step(inputs[0], inputs[kSets - 1]) && (kSets == 1 || step(inputs[kSets - 1], inputs[0]))) {
  }
  slab.pair_with({problem, shape}, [](float& own, float& resting) { resting = own; });
  return chunk;
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
