// The direct kernel with the whole layer around it, for batches that are mostly single tokens.
#include <cstdint>

#include "cuda/decode/backend.hpp"
#include "cuda/decode/layer_block.cuh"
#include "cuda/decode/snapshots.cuh"
#include "cuda/ptx/cluster_barrier.cuh"
#include "cuda/runtime/launch.cuh"

namespace deltarule::detail::gpu {
namespace {

using direct::BlockTile;
using direct::CellShare;
using direct::doubts_plain_decode;
using direct::kMostThreads;
using direct::kQuads;
using direct::LayerBlock;
using direct::LayerParameters;
using direct::LayerToken;
using direct::mailbox;
using direct::own_slots;
using direct::settle;

// Any sequence, if it has at most `longest` tokens.
template <typename Tile, bool kChannelGates>
__device__ __noinline__ void run_any_sequence(const Problem& problem, const DirectLayerPlan& plan,
                                              int64_t longest) {
  const Convolution& convolution = problem.serving.convolution;
  const int64_t index = sequence_of_block();
  const Sequence sequence = screen_in_block(problem, index);
  const LayerBlock<Tile, kChannelGates> block(problem, plan);
  const CellShare<Tile>& share = block.share;
  if (sequence.skipped && share.strip == 0) {
    skip_head(problem, sequence, index, share.head.value);
  }
  if (sequence.skipped || sequence.length > longest) {
    return;
  }
  const auto length = static_cast<int>(sequence.length);
  const HistoryPlace start = starting_history(problem, sequence, index);
  const ChannelView& histories = start.view != nullptr ? *start.view : convolution.state;
  const RawTaps history = block.load_history(histories, block.history_row(histories, start.offset),
                                             start.view != nullptr);
  const RawFilter raw_filter = block.load_filter(block.filter_rows());
  const auto parameters = block.load(block.parameter_rows());
  LayerToken<Row> rows = block.rows_at(place_of(sequence, 0, share.head));
  LayerToken<RawScalar> raw = block.load(rows, length > 0);
  const TileAddress<Tile> source(
      problem, starting_place(problem, sequence, index, share.head.value, share.column),
      sequence.read_slot >= 0);
  Tile tile;
  begin_load(tile, source);
  OutputCursor<Tile> output(problem, place_of(sequence, 0, share.head), share.column);
  const Filter filter = raw_filter.values();
  Taps inputs = history.values();
  finish_load(tile, source.dtype);
  const auto keep_history = [&](const HistoryPlace& place) {
    if (place.view != nullptr) {
      block.keep_history(*place.view, place.offset, inputs);
    }
  };
  int entry = 0;  // the first checkpoint not yet passed
#pragma unroll 1
  for (int token = 0; token < length; ++token) {
    const auto load_next = [&] {
      block.advance(rows);
      raw = block.load(rows, token + 1 < length);
    };
    const auto store_on_the_way = [&] {
      store_token_state(tile, problem, index, token, share.head.value, share.column);
      if (convolution.token_states.present()) {
        keep_history(token_history(problem, index, token));
      }
      if (const int64_t slot = due_checkpoint(problem, index, token + 1, entry); slot >= 0) {
        store_tile(tile, share.in(problem, problem.checkpoints, slot));
        keep_history(history_in(convolution.checkpoints, slot));
      }
    };
    block.expect_messages();
    output.write(problem, block.run_token(tile, LayerToken<RawScalar>(raw), parameters, token,
                                          filter, inputs, load_next, store_on_the_way));
  }
  if (sequence.write_slot >= 0) {
    store_tile(tile, share.in(problem, problem.final_state, sequence.write_slot));
    keep_history(history_in(convolution.state, sequence.write_slot));
  }
}

// Every address is ready before the wait, for a plain decode in the slot that it seems to have. The
// indices are screened while those loads are on their way.
template <typename Tile, bool kChannelGates>
__device__ __forceinline__ bool run_plain_decode(const Problem& problem,
                                                 const DirectLayerPlan& plan, int64_t longest) {
  const int64_t index = sequence_of_block();
  const int64_t likely = likely_slot(problem, index);
  const LayerBlock<Tile, kChannelGates> block(problem, plan);
  const CellShare<Tile>& share = block.share;
  const Prefetch& prefetch = plan.direct.prefetch;
  prefetch_if_first(problem, prefetch, index, share.head.value, share.strip);
  const bool packed = problem.cu_seqlens.present();
  if (!plan.may_be_plain || (packed && index >= problem.tokens)) {
    prefetch_ahead(problem, prefetch, index, share.head.value, share.strip);
    ptx::wait_for_opening();
    wait_unless_beside_prefill(longest);
    ptx::allow_next_grid();
    return false;
  }
  const auto row = static_cast<uint32_t>(index);
  const TokenPlace place{packed ? 0 : row, packed ? row : 0, share.head};
  const ChannelView& histories = problem.serving.convolution.state;
  const LayerToken<Row> rows = block.rows_at(place);
  const LayerParameters<Row> parameter_rows = block.parameter_rows();
  const FilterRows filter_rows = block.filter_rows();
  const Row history_row = block.history_row(histories, histories.offset(likely));
  TileAddress<Tile> source = share.in(problem, problem.initial_state, likely);
  settle(source.first);
  Sequence sequence = own_slots(problem, index);
  ptx::wait_for_opening();
  wait_unless_beside_prefill(longest);
  ptx::allow_next_grid();

  QuickScreen quick(problem, plan.direct.indices == Indices::kPlain);
  const RawTaps history = block.load_history(histories, history_row, likely >= 0);
  const auto raw = block.load(rows);
  const RawFilter filter = block.load_filter(filter_rows);
  const auto parameters = block.load(parameter_rows);
  Tile tile;
  begin_load(tile, source);
  if (quick.clears(row, static_cast<int>(likely))) {
    sequence.read_slot = sequence.write_slot = likely;
  } else if (plan.direct.has_indices &&
             __builtin_expect(__syncthreads_or(doubts_plain_decode(problem, index, sequence)), 0)) {
    return false;
  }
  Taps inputs = history.values();
  // Blocks of one cluster may have guessed differently, and all must go on the same way.
  if (__builtin_expect(sequence.read_slot != likely, 0)) {
    const Row actual = block.history_row(histories, histories.offset(sequence.read_slot));
    inputs = block.load_history(histories, actual, sequence.read_slot >= 0).values();
    begin_load(tile, share.in(problem, problem.initial_state, sequence.read_slot));
  }
  block.expect_messages();
  const auto finish_state = [&] {
    prefetch_ahead(problem, prefetch, index, share.head.value, share.strip);
    finish_load(tile, problem.initial_state.dtype);
  };
  const auto store_state = [&] {
    store_tile(tile, share.in(problem, problem.final_state, sequence.write_slot));
    if (sequence.write_slot >= 0) {
      block.keep_history(histories, histories.offset(sequence.write_slot), inputs);
    }
  };
  OutputCursor<Tile> output(problem, place, share.column);
  output.write(problem, block.run_token(tile, raw, parameters, 0, filter.values(), inputs,
                                        finish_state, store_state));
  return true;
}

template <typename Tile, bool kChannelGates>
__global__ void __launch_bounds__(kMostThreads, 1)
    layer_kernel(const __grid_constant__ Problem problem,
                 const __grid_constant__ DirectLayerPlan plan, int64_t longest) {
  if constexpr (ptx::kHasClusters) {
    const int64_t index = sequence_of_block();
    if (index >= problem.sequences) {
      fill_unclaimed_share(problem);
      return;
    }
    // Prompts leave at once, before they fetch a state.
    if (longest < INT64_MAX && problem.screened[index].length > longest) {
      return;
    }
    if (thread_index() == thread_count() - 1) {
      mailbox().convolved.init(1);
      mailbox().squared.init(1);
    }
    ptx::arrive_at_opening();
    if (!run_plain_decode<Tile, kChannelGates>(problem, plan, longest)) {
      run_any_sequence<Tile, kChannelGates>(problem, plan, longest);
    }
  }
}

template <typename Tile>
auto kernel_for(Variant variant) {
  return variant == Variant::kScalar ? layer_kernel<Tile, false> : layer_kernel<Tile, true>;
}

auto kernel_for(const Problem& problem, int32_t columns) {
  if (problem.state_layout == DELTARULE_STATE_VK) {  // its warps share nothing, so any number do
    return kernel_for<StateTile<kDirectKeys, kQuads, TileAccess::kValueRows>>(problem.variant);
  }
  return columns == kNarrowColumns
             ? kernel_for<BlockTile<TileAccess::kKeyRows, kNarrowColumns>>(problem.variant)
             : kernel_for<BlockTile<TileAccess::kKeyRows, kWideColumns>>(problem.variant);
}

}  // namespace

Status launch_direct_layer(const Problem& problem, const Queue& queue, int64_t longest) {
  const DirectLayerPlan plan = plan_direct_layer(problem, queue.chip);
  const Grid grid{
      .blocks = sequence_grid(problem, int64_t{problem.qk_heads} * plan.cluster_blocks, longest),
      .threads = static_cast<unsigned>(kDirectThreadsPerColumn * plan.direct.columns),
      .cluster_blocks = static_cast<unsigned>(plan.cluster_blocks),
      .overlaps_prior = true};
  return launch(kernel_for(problem, plan.direct.columns), grid, queue, problem, plan, longest);
}

}  // namespace deltarule::detail::gpu
