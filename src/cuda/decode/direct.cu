// Decode, where memory or latency decides the time. Nothing is staged: a thread loads the channels
// that meet its cells.
#include <cstdint>

#include "cuda/decode/direct.hpp"
#include "cuda/decode/prefetch.cuh"
#include "cuda/decode/recurrence.cuh"
#include "cuda/decode/sequence_grid.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/screen/in_block.cuh"

namespace deltarule::detail::gpu {
namespace {

constexpr int kQuads = 2;
constexpr int kQuadStride = kDirectKeys / kQuads;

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

// A thread's channels of the token. kChannelGates is false only if neither g nor beta has channels.
template <bool kChannelGates>
struct LaneToken {
  Four query[kQuads], key[kQuads], erase[kQuads], decay[kQuads];
  Four value;  // w * v
  float beta;

  // `keys` and `columns` count those from the thread's first on.
  __device__ __forceinline__ LaneToken(const Problem& problem, const TokenRows& rows, int keys,
                                       int columns) {
    const bool channel_erase = kChannelGates && problem.beta.per_channel;
    const ScalarGates gates(problem, rows);
    const RawKeys<true> raw[kQuads] = {{problem, rows, 0, keys, kChannelGates},
                                       {problem, rows, kQuadStride, keys, kChannelGates}};
    const RawFour<true> raw_value(rows.value, columns);
    const RawFour<true> raw_w(rows.w, channel_erase ? columns : 0);
    beta = gates.head_beta(problem);
    const float head_decay = gates.head_decay(problem);
    with_constant_dtype(problem.q.dtype, [&](int dtype) {
      value = raw_value.values(dtype);
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        query[quad] = raw[quad].query.values(dtype);
        key[quad] = erase[quad] = raw[quad].key.values(dtype);
      }
    });
    Four write = {{beta, beta, beta, beta}};
    decay[0] = decay[1] = {{head_decay, head_decay, head_decay, head_decay}};
    if (kChannelGates && problem.g.per_channel) {
      decay[0] = raw[0].decays(problem, gates);
      decay[1] = raw[1].decays(problem, gates);
    }
    if (channel_erase) {
      erase[0] = raw[0].erasing(problem, key[0]);
      erase[1] = raw[1].erasing(problem, key[1]);
      write = raw_w.values();
    }
    value = four_of([&](int index) { return write.at[index] * value.at[index]; });
  }
};

__device__ __forceinline__ float norm_factor(const Problem& problem, float squares) {
  return problem.l2_norm ? ptx::rsqrt(squares + static_cast<float>(kL2NormEpsilon)) : 1.0F;
}

// Calls store() once the state is final, ahead of the output's exchange between lanes.
template <bool kChannelGates, typename Tile, typename Store>
__device__ __forceinline__ float take_step(Tile& tile, const Problem& problem,
                                           const LaneToken<kChannelGates>& token, Store store) {
  __shared__ SharedReadings<Tile> shared[2];
  along(tile, token.decay, [](float& cell, int, float decay) { cell *= decay; });
  const Reading stored = sum_over_keys(read_along(tile, token.erase, token.key), shared[0]);
  const float key_scale = norm_factor(problem, stored.squares);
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
  return column_of_lane<Tile>(result.columns) * norm_factor(problem, result.squares);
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

  __device__ __forceinline__ CellShare(const Problem& problem, const DirectPlan& plan) {
    head.value = static_cast<int>(blockIdx.x / plan.strips);
    head.key = problem.q.head_of(head.value);
    strip = static_cast<int>(blockIdx.x) - head.value * plan.strips;
    column = strip * Tile::kColumns + Tile::column_in_block();
    keys = problem.key_dim - Tile::first_key(0);
    columns = problem.value_dim - column;
  }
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

// Any sequence, if it has at most `longest` tokens.
template <typename Tile>
__device__ __noinline__ void run_any_sequence(const Problem& problem, const DirectPlan& plan,
                                              int64_t longest) {
  const CellShare<Tile> share(problem, plan);
  const Sequence sequence = screen_in_block<true>(problem, share.sequence);
  if (sequence.skipped && share.strip == 0) {
    skip_head(problem, sequence, share.sequence, share.head.value);
  }
  if (sequence.skipped || sequence.length > longest) {
    return;
  }
  const TileAddress<Tile> source = share.in(problem, problem.initial_state, sequence.read_slot);
  Tile tile;
  begin_load(tile, source);
  finish_load(tile, source.dtype);
  OutputCursor<Tile> output(problem, place_of(sequence, 0, share.head), share.column);
#pragma unroll 1
  for (int position = 0; position < static_cast<int>(sequence.length); ++position) {
    const TokenRows rows(problem, place_of(sequence, position, share.head), Tile::first_key(0),
                         share.column);
    const LaneToken<true> token(problem, rows, share.keys, share.columns);
    output.write(problem, plan.scale * take_step(tile, problem, token, [] {}));
  }
  store_tile(tile, share.in(problem, problem.final_state, sequence.write_slot));
}

// The tokens' addresses are ready before the wait, and without indices the states' too. For that, a
// packed batch is first taken to have token i as sequence i, which is how engines put decodes.
template <typename Tile, bool kChannelGates, bool kPacked>
__global__ void __launch_bounds__(kDirectThreadsPerColumn* Tile::kColumns,
                                  (kChannelGates || kPacked ? 128 : 192) / Tile::kColumns)
    one_token_kernel(const __grid_constant__ Problem problem,
                     const __grid_constant__ DirectPlan plan, int64_t longest) {
  const CellShare<Tile> share(problem, plan);
  if (share.sequence >= problem.sequences) {
    if constexpr (kPacked) {
      fill_unclaimed_share(problem);
    }
    return;
  }
  // Prompts leave at once, before they fetch a state.
  if (kPacked && longest < INT64_MAX && problem.screened[share.sequence].length > longest) {
    return;
  }
  share.prefetch(problem, plan);
  const auto index = static_cast<uint32_t>(share.sequence);
  const TokenPlace place{kPacked ? 0 : index, kPacked ? index : 0, share.head};
  const TokenRows rows(problem, place, Tile::first_key(0), share.column);
  Sequence sequence{.read_slot = problem.initial_state.present() ? share.sequence : -1,
                    .write_slot = problem.final_state.present() ? share.sequence : -1};
  if (kPacked || __builtin_expect(plan.has_indices, 0)) {
    wait_unless_beside_prefill(kPacked ? longest : INT64_MAX);
    bool suspect = false;
    if (problem.screened != nullptr) {
      sequence = resolve_sequence(problem, share.sequence);
    } else {
      suspect = block_suspects_clash(problem, share.sequence);
      sequence = {.length = 1};
      if constexpr (kPacked) {
        read_rows(problem, share.sequence, sequence);
      }
      read_slots(problem, share.sequence, sequence);
    }
    const bool is_elsewhere = kPacked && (sequence.first_row != index || sequence.length != 1);
    if (suspect || sequence.skipped || sequence.faults != 0 || is_elsewhere) {
      run_any_sequence<Tile>(problem, plan, longest);
      return;
    }
  }
  const TileAddress<Tile> source = share.in(problem, problem.initial_state, sequence.read_slot);
  const TileAddress<Tile> target = share.in(problem, problem.final_state, sequence.write_slot);
  OutputCursor<Tile> output(problem, place, share.column);
  wait_unless_beside_prefill(kPacked ? longest : INT64_MAX);
  ptx::allow_next_grid();

  Tile tile;
  begin_load(tile, source);
  const LaneToken<kChannelGates> token(problem, rows, share.keys, share.columns);
  finish_load(tile, source.dtype);
  output.write(problem,
               plan.scale * take_step(tile, problem, token, [&] { store_tile(tile, target); }));
}

template <typename Tile, bool kPacked>
auto kernel_for(Variant variant) {
  return variant == Variant::kScalar ? one_token_kernel<Tile, false, kPacked>
                                     : one_token_kernel<Tile, true, kPacked>;
}

template <typename Tile>
Status launch_for(const Problem& problem, const DirectPlan& plan, const Queue& queue,
                  int64_t longest) {
  const Grid grid{
      .blocks = sequence_grid(problem, int64_t{problem.value_heads} * plan.strips, longest),
      .threads = kDirectThreadsPerColumn * Tile::kColumns,
      .overlaps_prior = true};
  return launch(problem.cu_seqlens.present() ? kernel_for<Tile, true>(problem.variant)
                                             : kernel_for<Tile, false>(problem.variant),
                grid, queue, problem, plan, longest);
}

}  // namespace

Status launch_direct(const Problem& problem, const Queue& queue, int64_t longest) {
  const DirectPlan plan = plan_direct(problem);
  if (problem.state_layout == DELTARULE_STATE_VK) {
    return launch_for<BlockTile<TileAccess::kValueRows, kNarrowColumns>>(problem, plan, queue,
                                                                         longest);
  }
  return plan.columns == kNarrowColumns
             ? launch_for<BlockTile<TileAccess::kKeyRows, kNarrowColumns>>(problem, plan, queue,
                                                                           longest)
             : launch_for<BlockTile<TileAccess::kKeyRows, kWideColumns>>(problem, plan, queue,
                                                                         longest);
}

}  // namespace deltarule::detail::gpu
