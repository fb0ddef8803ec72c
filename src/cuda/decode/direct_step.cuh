// One token of the direct kernels, where memory or latency decides the time. Nothing is staged: a
// thread loads the channels that meet its cells.
#pragma once

#include <cstdint>

#include "cuda/decode/prefetch.cuh"
#include "cuda/decode/recurrence.cuh"
#include "cuda/decode/sequence_grid.cuh"
#include "cuda/screen/in_block.cuh"

namespace deltarule::detail::gpu::direct {

inline constexpr int kQuads = 2;
inline constexpr int kQuadStride = kDirectKeys / kQuads;

// The block is one tile, so that it covers whole lines of the state in either layout.
template <TileAccess kAccess, int kColumns>
using BlockTile = StateTile<kDirectKeys, kQuads, kAccess, kDirectThreadsPerColumn * kColumns>;

// Four columns of S^T x, and the sum of the squares of x.
struct Reading {
  Four columns = {};
  float squares = 0.0F;

  __device__ __forceinline__ void add(const Reading& other) {
    columns = four_of([&](int index) { return columns.at[index] + other.columns.at[index]; });
    squares += other.squares;
  }
};

template <typename Tile>
struct SharedReadings {
  static constexpr int kWarps = Tile::kKeyLanes * Tile::kValueLanes / 32;
  float4 columns[kWarps][Tile::kValueLanes];
  float squares[kWarps];
};

template <typename Tile>
__device__ __forceinline__ Reading sum_over_keys(Reading sum, SharedReadings<Tile>& shared) {
#pragma unroll
  for (int lanes = Tile::kKeyLaneStep; lanes < min(32, Tile::kKeyLaneStep * Tile::kKeyLanes);
       lanes *= 2) {
    const auto other = [&](float own) { return __shfl_xor_sync(kFullWarp, own, lanes); };
    sum.add({four_of([&](int index) { return other(sum.columns.at[index]); }), other(sum.squares)});
  }
  if constexpr (Tile::kKeyRows) {
    const unsigned lane = threadIdx.x % 32;
    if (lane < Tile::kValueLanes) {
      store_four(&shared.columns[threadIdx.x / 32][lane].x, sum.columns);
    }
    if (lane == 0) {
      shared.squares[threadIdx.x / 32] = sum.squares;
    }
    __syncthreads();
    sum = {load_four(&shared.columns[0][lane % Tile::kValueLanes].x), shared.squares[0]};
#pragma unroll
    for (int warp = 1; warp < shared.kWarps; ++warp) {
      sum.add({load_four(&shared.columns[warp][lane % Tile::kValueLanes].x), shared.squares[warp]});
    }
  }
  return sum;
}

// Calls visit(cell, column, the element of `row` at the cell's key).
template <typename Tile, typename Visit>
__device__ __forceinline__ void along(Tile& tile, const Four (&row)[kQuads], Visit visit) {
  tile.for_each_cell([&](float& cell, int ordinal) {
    visit(cell, ordinal % 4, row[ordinal / 16].at[ordinal / 4 % 4]);
  });
}

template <typename Tile>
__device__ __forceinline__ Reading read_along(Tile& tile, const Four (&row)[kQuads],
                                              const Four (&normed)[kQuads]) {
  Reading reading;
  along(tile, row, [&](float cell, int column, float factor) {
    reading.columns.at[column] = fmaf(cell, factor, reading.columns.at[column]);
  });
  reading.squares = add_squares(0.0F, normed[0]) + add_squares(0.0F, normed[1]);
  return reading;
}

// A thread's channels of q, k and v.
struct LaneInputs {
  Four query[kQuads], key[kQuads];
  Four value;
};

// A thread's channels of the token, on their way. kChannelGates is false only if neither g nor beta
// has channels.
template <bool kChannelGates>
struct RawToken {
  ScalarGates gates;
  RawKeys<true> keys[kQuads];
  RawFour<true> value, w;

  // `key_count` and `columns` count those from the thread's first on.
  __device__ __forceinline__ RawToken(const Problem& problem, const TokenRows& rows, int key_count,
                                      int columns)
      : gates(problem, rows),
        keys{{problem, rows, 0, key_count, kChannelGates},
             {problem, rows, kQuadStride, key_count, kChannelGates}},
        value(rows.value, columns),
        w(rows.w, kChannelGates && problem.beta.per_channel ? columns : 0) {
    __syncwarp();  // or ptxas waits for the first loads before it has issued the last
  }

  [[nodiscard]] __device__ __forceinline__ LaneInputs inputs(int dtype) const {
    LaneInputs widened;
    with_constant_dtype(dtype, [&](int known) {
      // A bf16 layer's convolved q and k can be fp16.
      widened.value = known == DELTARULE_F16 ? value.values() : value.values(known);
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        widened.query[quad] = keys[quad].query.values(known);
        widened.key[quad] = keys[quad].key.values(known);
      }
    });
    return widened;
  }
};

template <bool kChannelGates>
struct LaneToken : LaneInputs {  // its value is w * v
  Four erase[kQuads], decay[kQuads];
  float beta;

  LaneToken() = default;
  __device__ __forceinline__ LaneToken(const Problem& problem, const RawToken<kChannelGates>& raw) {
    beta = raw.gates.head_beta(problem);
    const float head_decay = raw.gates.head_decay(problem);
    decay[0] = decay[1] = {{head_decay, head_decay, head_decay, head_decay}};
    if (kChannelGates && problem.g.per_channel) {
      decay[0] = raw.keys[0].decays(problem, raw.gates);
      decay[1] = raw.keys[1].decays(problem, raw.gates);
    }
    static_cast<LaneInputs&>(*this) = raw.inputs(problem.q.dtype);
    Four write = {{beta, beta, beta, beta}};
    erase[0] = key[0];
    erase[1] = key[1];
    if (kChannelGates && problem.beta.per_channel) {
      erase[0] = raw.keys[0].erasing(problem, key[0]);
      erase[1] = raw.keys[1].erasing(problem, key[1]);
      write = raw.w.values();
    }
    value = four_of([&](int index) { return write.at[index] * value.at[index]; });
  }
};

// Calls store() once the state is final, ahead of the output's exchange between lanes.
template <bool kChannelGates, typename Tile, typename Store>
__device__ __forceinline__ float take_step(Tile& tile, const Problem& problem,
                                           const LaneToken<kChannelGates>& token, Store store) {
  __shared__ SharedReadings<Tile> shared[2];
  along(tile, token.decay, [](float& cell, int, float decay) { cell *= decay; });
  const Reading stored = sum_over_keys(read_along(tile, token.erase, token.key), shared[0]);
  const float key_scale = l2_factor(problem, stored.squares);
  const Four update = four_of([&](int at) {
    return key_scale * fmaf(-token.beta * key_scale, stored.columns.at[at], token.value.at[at]);
  });
  along(tile, token.key,
        [&](float& cell, int at, float key) { cell = fmaf(key, update.at[at], cell); });
  Reading result = read_along(tile, token.query, token.query);
  if (problem.state_limit > 0) {
    clamp_state(tile, problem.state_limit);
  }
  store();
  result = sum_over_keys(result, shared[1]);
  return column_of_lane<Tile>(result.columns) * l2_factor(problem, result.squares);
}

// Where a thread's cells lie.
template <typename Tile>
struct CellShare {
  int64_t sequence = sequence_of_block();
  Head head;
  int strip;
  int column;
  int keys;  // of the state, from the thread's first on
  int columns;

  __device__ __forceinline__ CellShare(const Problem& problem, Head own_head, int own_strip,
                                       int block_columns)
      : head(own_head),
        strip(own_strip),
        column(strip * block_columns + Tile::column_in_block()),
        keys(problem.key_dim - Tile::first_key(0)),
        columns(problem.value_dim - column) {}

  __device__ __forceinline__ void prefetch(const Problem& problem, const DirectPlan& plan) const {
    prefetch_if_first(problem, plan.prefetch, sequence, head.value, strip);
    prefetch_ahead(problem, plan.prefetch, sequence, head.value, strip);
  }
  [[nodiscard]] __device__ __forceinline__ TileAddress<Tile> in(const Problem& problem,
                                                                const StateView& pool,
                                                                int64_t slot) const {
    return {problem, {pool, pool.offset(slot, head.value), column}, slot >= 0};
  }
};

// A plain decode is sound, and is token `index` of a packed batch or the one token of a dense
// entry. That is how engines put decodes. The block's sequence is one if no thread doubts it, and
// `sequence` then has its slots.
__device__ __forceinline__ bool doubts_plain_decode(const Problem& problem, int64_t index,
                                                    Sequence& sequence) {
  const bool packed = problem.cu_seqlens.present();
  bool suspect = false;
  if (problem.screened != nullptr) {
    sequence = resolve_sequence(problem, index);
  } else {
    suspect = suspects_clash(problem, index);
    sequence = {.length = 1};
    if (packed) {
      read_rows(problem, index, sequence);
    }
    read_slots(problem, index, sequence);
  }
  const bool is_elsewhere = packed && (sequence.first_row != index || sequence.length != 1);
  return suspect || sequence.skipped || sequence.faults != 0 || is_elsewhere;
}

// What a sequence without indices has.
__device__ __forceinline__ Sequence own_slots(const Problem& problem, int64_t index) {
  return {.read_slot = problem.initial_state.present() ? index : -1,
          .write_slot = problem.final_state.present() ? index : -1};
}

}  // namespace deltarule::detail::gpu::direct
