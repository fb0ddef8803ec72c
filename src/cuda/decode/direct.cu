// The direct kernel: the recurrence alone, for batches that are mostly single tokens.
#include <cstdint>

#include "cuda/decode/backend.hpp"
#include "cuda/decode/direct_step.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"

namespace deltarule::detail::gpu {
namespace {

using direct::BlockTile;
using direct::CellShare;
using direct::doubts_plain_decode;
using direct::LaneToken;
using direct::own_slots;
using direct::RawToken;
using direct::take_step;

template <typename Tile>
__device__ __forceinline__ CellShare<Tile> share_of_block(const Problem& problem,
                                                          const DirectPlan& plan) {
  const auto head = static_cast<int>(blockIdx.x / plan.strips);
  return {problem,
          {head, problem.q.head_of(head)},
          static_cast<int>(blockIdx.x) - head * plan.strips,
          Tile::kColumns};
}

// Any sequence, if it has at most `longest` tokens.
template <typename Tile>
__device__ __noinline__ void run_any_sequence(const Problem& problem, const DirectPlan& plan,
                                              int64_t longest) {
  const auto share = share_of_block<Tile>(problem, plan);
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
    const LaneToken<true> token(problem, {problem, rows, share.keys, share.columns});
    output.write(problem, plan.scale * take_step(tile, problem, token, [] {}));
  }
  store_tile(tile, share.in(problem, problem.final_state, sequence.write_slot));
}

// The addresses are ready before the wait. For that, a sequence with indices is taken to be a plain
// decode in the slot that it seems to have, and is screened while its loads are on their way.
// Without kGeneral there are no indices and no stochastic rounding, and more blocks fit.
template <typename Tile, bool kChannelGates, bool kGeneral>
__global__ void __launch_bounds__(kDirectThreadsPerColumn* Tile::kColumns,
                                  (kChannelGates || kGeneral ? 128 : 192) / Tile::kColumns)
    one_token_kernel(const __grid_constant__ Problem problem,
                     const __grid_constant__ DirectPlan plan, int64_t longest) {
  const auto share = share_of_block<Tile>(problem, plan);
  if (share.sequence >= problem.sequences) {
    if constexpr (kGeneral) {
      fill_unclaimed_share(problem);
    }
    return;
  }
  // Prompts leave at once, before they fetch a state.
  if (kGeneral && longest < INT64_MAX && problem.screened[share.sequence].length > longest) {
    return;
  }
  Sequence sequence = own_slots(problem, share.sequence);
  const int64_t likely = kGeneral ? likely_slot(problem, share.sequence) : sequence.read_slot;
  share.prefetch(problem, plan);
  const bool packed = kGeneral && problem.cu_seqlens.present();
  const auto index = static_cast<uint32_t>(share.sequence);
  const TokenPlace place{packed ? 0 : index, packed ? index : 0, share.head};
  const TokenRows rows(problem, place, Tile::first_key(0), share.column);
  const TileAddress<Tile> source = share.in(problem, problem.initial_state, likely);
  TileAddress<Tile> target =
      share.in(problem, problem.final_state, kGeneral ? likely : sequence.write_slot);
  OutputCursor<Tile> output(problem, place, share.column);
  wait_unless_beside_prefill(longest);  // without its test, ptxas lifts it above the addresses
  ptx::allow_next_grid();
  if (packed && share.sequence >= problem.tokens) {
    run_any_sequence<Tile>(problem, plan, longest);
    return;
  }

  QuickScreen quick(problem, kGeneral && plan.indices == Indices::kPlain);
  Tile tile;
  begin_load(tile, source);
  const RawToken<kChannelGates> raw(problem, rows, share.keys, share.columns);
  if (kGeneral && __builtin_expect(!quick.clears(index, static_cast<int>(likely)), 0)) {
    const bool doubts = doubts_plain_decode(problem, share.sequence, sequence);
    if (__builtin_expect(__syncthreads_or(doubts || sequence.read_slot != likely), 0)) {
      run_any_sequence<Tile>(problem, plan, longest);
      return;
    }
    target = share.in(problem, problem.final_state, sequence.write_slot);
  }
  const LaneToken<kChannelGates> token(problem, raw);
  finish_load(tile, source.dtype);
  const auto store = [&] { store_tile<false, kGeneral>(tile, target); };
  output.write(problem, plan.scale * take_step(tile, problem, token, store));
}

template <typename Tile, bool kGeneral>
auto kernel_for(Variant variant) {
  return variant == Variant::kScalar ? one_token_kernel<Tile, false, kGeneral>
                                     : one_token_kernel<Tile, true, kGeneral>;
}

template <typename Tile>
Status launch_for(const Problem& problem, const DirectPlan& plan, const Queue& queue,
                  int64_t longest) {
  const Grid grid{
      .blocks = sequence_grid(problem, int64_t{problem.value_heads} * plan.strips, longest),
      .threads = kDirectThreadsPerColumn * Tile::kColumns,
      .overlaps_prior = true};
  const bool general = plan.has_indices || problem.final_state.rounding_seed != nullptr;
  return launch(
      general ? kernel_for<Tile, true>(problem.variant) : kernel_for<Tile, false>(problem.variant),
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
