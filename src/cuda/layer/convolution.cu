// The convolution as a pass of its own. A thread takes a few channels down one tile of a sequence's
// rows. That of the first tile reads the history, and so it alone may store the later ones.
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuda/layer/backend.hpp"
#include "cuda/layer/channels.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/screen/in_block.cuh"
#include "plan/decode.hpp"

namespace deltarule::detail::gpu {
namespace {

using prefill::fused_sm90::FusedLayer;
using prefill::fused_sm90::kHistoryRows;

constexpr int kThreads = 128;
constexpr int kBlockGates = 8 * kThreads;

struct Pass {
  ConvolvedViews targets;
  ChannelView starting_histories, draft_histories;  // every sequence's lie in the same view
  FusedLayer fused;
  int32_t channels;  // that are convolved: with `fused`, those of q and k
  int32_t tile_blocks;
  int32_t tiles;
  int32_t value_blocks;  // of each sequence, for `fused`
  int32_t gate_blocks;
  Indices indices;
  bool in_tiles;  // otherwise a sequence is one tile
};

// In a packed batch, sequence n's tiles are numbered from first_row / kTileRows + n on.
__device__ __forceinline__ int first_tile(const Problem& problem, int sequence) {
  return problem.screened[sequence].first_row / kTileRows + sequence;
}

struct Tile {
  int sequence;
  int number;  // within it; there may be no such tile
};

// By a whole warp, which narrows the search 32 times in each round.
__device__ __forceinline__ Tile find_tile(const Problem& problem, const Pass& pass, int tile) {
  auto count = static_cast<int>(problem.sequences);
  if (!pass.in_tiles || !problem.cu_seqlens.present()) {
    const int each = pass.tiles / count;
    return {tile / each, tile % each};
  }
  int first = 0;
  while (count > 1) {
    const int step = ceil_div(count, 32);
    const int probe = lane_index() * step;
    const bool passed = probe > 0 && probe < count && first_tile(problem, first + probe) <= tile;
    const int skipped = __popc(__ballot_sync(kFullWarp, passed)) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  return {first, tile - first_tile(problem, first)};
}

// What Hopper's prefill needs of v's channels: see FusedLayer.
template <typename Own>
__device__ __forceinline__ void hand_over_values(const Problem& problem, const Pass& pass,
                                                 int index, int first) {
  const Convolution& convolution = problem.serving.convolution;
  const int64_t row_floats = convolution.channels - pass.channels;
  if (first >= row_floats) {
    return;
  }
  const ChannelView& norm = problem.serving.norm.weight;
#pragma unroll 1
  for (int channel = first; index == 0 && channel < first + Own::kWidth; ++channel) {
    const Filter filter = RawFilter(convolution, pass.channels + channel).values();
    float* column = pass.fused.filters + channel;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      column[tap * row_floats] = 0.5F * filter.weights.at[tap];
    }
    column[FusedLayer::kBiasRow * row_floats] = 0.5F * filter.bias;
    column[FusedLayer::kNormRow * row_floats] =
        norm.present() ? load_element(norm.data, norm.dtype, channel % problem.value_dim) : 1.0F;
  }
  const Sequence sequence = resolve_sequence(problem, index);
  if (sequence.skipped) {
    return;
  }
  const Own channels(problem, sequence, index, pass.channels + first);
  typename Own::Window history;
  channels.load_history(history);
  float* rows = pass.fused.histories + index * kHistoryRows * row_floats + first;
#pragma unroll
  for (int row = 0; row < kHistoryRows; ++row) {
    // Its zero weight would not hide a NaN that lies outside the width.
    const bool counts = row >= kTaps - convolution.weight.columns;
    Own::for_each([&](int channel) {
      rows[row * row_floats + channel] = counts ? history[channel].at[row + 1] : 0.0F;
    });
  }
  channels.store_histories(history);
}

// And of the scalar gates, whose activations would not fit its instruction cache. Rows outside
// every sequence do no harm.
__device__ __forceinline__ void hand_over_gates(const Problem& problem, const Pass& pass,
                                                unsigned block) {
  const auto heads = static_cast<unsigned>(problem.value_heads);
  const auto tokens = static_cast<unsigned>(problem.tokens);
  const unsigned end =
      min((block + 1) * kBlockGates, static_cast<unsigned>(problem.batch) * tokens * heads);
#pragma unroll 1
  for (unsigned index = block * kBlockGates + threadIdx.x; index < end; index += kThreads) {
    const auto head = static_cast<int>(index % heads);
    const unsigned row = index / heads;
    const auto load = [&](const TokenView& view) {
      return RawScalar(
          row_at(view.data, view.dtype, view.offset(row / tokens, row % tokens, head)));
    };
    const RawScalar g = load(problem.g);
    const RawScalar beta = load(problem.beta);
    reinterpret_cast<float2*>(pass.fused.gates)[index] = {
        channel_log_decay(problem, g.value(), problem.g.head_of(head), 0),
        problem.beta.present() ? erase_gate(problem, beta.value()) : 1.0F};
  }
}

template <typename Own>
__global__ void __launch_bounds__(kThreads, 4)
    convolution_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  const auto first_channel = [](unsigned block) {
    return static_cast<int>(block * kThreads + threadIdx.x) * Own::kWidth;
  };
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  // Early rows come last, so that the recurrence finds them in L2. But the very first tile may have
  // many histories to store, and must not be the straggler.
  const unsigned block = blockIdx.x < static_cast<unsigned>(pass.tile_blocks)
                             ? blockIdx.x
                             : gridDim.x - 1 + pass.tile_blocks - blockIdx.x;
  if (const unsigned others = gridDim.x - pass.gate_blocks; block >= others) {
    hand_over_gates(problem, pass, block - others);
    return;
  }
  if (const unsigned tile_blocks = pass.tiles * pass.tile_blocks; block >= tile_blocks) {
    hand_over_values<Own>(problem, pass,
                          static_cast<int>((block - tile_blocks) / pass.value_blocks),
                          first_channel((block - tile_blocks) % pass.value_blocks));
    return;
  }
  const int first = first_channel(block % pass.tile_blocks);
  const Convolution& convolution = problem.serving.convolution;
  const Tile tile = find_tile(problem, pass, static_cast<int>(block / pass.tile_blocks));
  const Sequence sequence = pass.in_tiles ? resolve_sequence(problem, tile.sequence)
                                          : screen_in_block(problem, tile.sequence);
  const int64_t begin = int64_t{tile.number} * kTileRows;
  if (sequence.skipped || first >= pass.channels || begin < 0 ||
      (begin > 0 && begin >= sequence.length) ||
      (problem.screened == nullptr && log_faults(problem, sequence, tile.sequence) != 0)) {
    return;
  }
  const Own channels(problem, sequence, tile.sequence, first);
  const int64_t end = pass.in_tiles ? min(begin + kTileRows, sequence.length) : sequence.length;
  if constexpr (Own::kVectorised) {
    channels.prefetch(begin, end);
  }
  typename Own::Window window;
  if (begin > 0) {
    channels.load_halo(window, begin);
  }
  Filter filters[Own::kWidth];
  load_filters(filters, convolution, first);
  if (begin == 0) {
    channels.load_history(window);
    channels.store_histories(window);
  }
  if (problem.serving.parents.present()) {
    channels.convolve_tree(pass.targets, filters, window);
  } else if (Own::kVectorised && pass.in_tiles && end - begin == kTileRows &&
             convolution.weight.columns == kTaps) {
    channels.normalises(pass.targets)
        ? channels.template convolve_tile<true>(pass.targets, filters, window, begin)
        : channels.template convolve_tile<false>(pass.targets, filters, window, begin);
  } else {
    channels.convolve_chain(pass.targets, filters, window, begin, end);
  }
}

// For a few tokens in a chain. Its time is that of one warp's instructions, so every history is
// stored straight from the moving window.
template <typename Own>
__global__ void __launch_bounds__(kThreads, 8)
    short_convolution_kernel(const __grid_constant__ Problem problem,
                             const __grid_constant__ Pass pass) {
  const Convolution& convolution = problem.serving.convolution;
  const int index = static_cast<int>(blockIdx.x / pass.tile_blocks);
  const int first =
      static_cast<int>(blockIdx.x % pass.tile_blocks * kThreads + threadIdx.x) * Own::kWidth;
  const bool has_channels = first < pass.channels;
  if (has_channels) {
    ptx::prefetch_l2(taps_of(convolution.weight, 0, first).data);
  }
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  const Sequence sequence = find_sequence(problem, pass.indices, index);
  if (sequence.skipped || !has_channels) {
    return;
  }
  const Own channels(problem, sequence, index, first);
  auto next = channels.load(0, sequence.length > 0);
  if (problem.screened == nullptr && log_faults(problem, sequence, index) != 0) {
    return;
  }
  const HistoryPlace start = starting_history(problem, sequence, index);
  typename Own::Window window;
  if (start.view != nullptr) {
    load_taps(window, pass.starting_histories, start.offset, first);
  }
  Filter filters[Own::kWidth];
  load_filters(filters, convolution, first);
  typename Own::Output output(channels, pass.targets, 0);
  output.normalises = false;
  const auto length = static_cast<int>(sequence.length);
#pragma unroll 1
  for (int token = 0; token < length; ++token) {
    Own::push(window, next.values());
    next = channels.load(token + 1, token + 1 < length);
    output.write(filters, window);
    if (const HistoryPlace place = draft_history(problem, sequence, index, token); place.view) {
      store_taps(window, pass.draft_histories, place.offset, first);
    }
  }
  const HistoryPlace last = history_in(convolution.state, sequence.write_slot);
  if (last.view != nullptr && !logs_histories(problem, sequence)) {
    store_taps(window, convolution.state, last.offset, first);
  }
}

// Only the L2 norm needs four unaligned channels in a thread, and the short kernel has none.
using UnalignedQuad = Channels<0, 4>;

template <typename Own>
Status launch_for(const Problem& problem, Pass pass, const Queue& queue) {
  constexpr int32_t kBlockChannels = kThreads * Own::kWidth;
  int64_t tiles = problem.sequences;
  if (pass.in_tiles) {
    tiles = problem.cu_seqlens.present()
                ? problem.tokens / kTileRows + problem.sequences
                : ceil_div<int64_t>(problem.tokens, kTileRows) * problem.sequences;
  }
  pass.tile_blocks = ceil_div(pass.channels, kBlockChannels);
  pass.value_blocks =
      ceil_div(problem.serving.convolution.channels - pass.channels, kBlockChannels);
  if (pass.fused.filters != nullptr && problem.variant == Variant::kScalar) {
    pass.gate_blocks = static_cast<int32_t>(
        ceil_div<int64_t>(problem.batch * problem.tokens * problem.value_heads, kBlockGates));
  }
  const int64_t blocks =
      tiles * pass.tile_blocks + problem.sequences * pass.value_blocks + pass.gate_blocks;
  if (blocks > INT32_MAX) {
    return {DELTARULE_UNSUPPORTED, "conv_weight: too many tokens and channels for one call"};
  }
  if (blocks == 0) {
    return {};
  }
  pass.tiles = static_cast<int32_t>(tiles);
  auto kernel = convolution_kernel<Own>;
  if constexpr (!std::is_same_v<Own, UnalignedQuad>) {
    const bool is_short = !pass.in_tiles && !pass.targets.normalises &&
                          !problem.serving.parents.present() &&
                          !problem.serving.convolution.checkpoints.present();
    kernel = is_short ? short_convolution_kernel<Own> : kernel;
  }
  return launch(
      kernel,
      {.blocks = static_cast<unsigned>(blocks), .threads = kThreads, .overlaps_prior = true}, queue,
      problem, pass);
}

}  // namespace

Status launch_convolution(const Problem& problem, const Problem& after, const Saves& saves,
                          bool in_tiles, const FusedLayer& fused, const Queue& queue) {
  const Convolution& convolution = problem.serving.convolution;
  if (!convolution.present() || problem.sequences == 0) {
    return {};
  }
  const int32_t channels =
      fused.filters != nullptr ? 2 * problem.qk_heads * problem.key_dim : convolution.channels;
  const bool normalises = problem.l2_norm && !after.l2_norm;
  const Pass pass{.targets = {{after.q, after.k, after.v}, normalises, saves},
                  .starting_histories = problem.serving.resumes_token_state
                                            ? convolution.token_states
                                            : convolution.state,
                  .draft_histories = problem.serving.log.takes_tokens() ? convolution.state
                                                                        : convolution.token_states,
                  .fused = fused,
                  .channels = channels,
                  .tile_blocks = 0,
                  .tiles = 0,
                  .value_blocks = 0,
                  .gate_blocks = 0,
                  .indices = classify_indices(problem),
                  .in_tiles = in_tiles};
  if (!is_vectorised(problem) || !is_vectorised(after)) {
    return (normalises ? launch_for<UnalignedQuad> : launch_for<Channels<0, 1>>)(problem, pass,
                                                                                 queue);
  }
  const auto narrow = problem.q.dtype == DELTARULE_BF16 ? launch_for<Channels<DELTARULE_BF16>>
                                                        : launch_for<Channels<DELTARULE_F16>>;
  return (problem.q.dtype == DELTARULE_F32 ? launch_for<Channels<DELTARULE_F32>> : narrow)(
      problem, pass, queue);
}

}  // namespace deltarule::detail::gpu
