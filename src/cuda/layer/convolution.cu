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

constexpr int kThreads = 128;

struct Pass {
  ConvolvedViews targets;
  ChannelView starting_histories, draft_histories;  // every sequence's lie in the same view
  int32_t tile_blocks;
  int32_t tiles;
  Indices indices;
  bool in_tiles;  // otherwise a sequence is one tile
};

template <typename Own>
__global__ void __launch_bounds__(kThreads, 4)
    convolution_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  const Convolution& convolution = problem.serving.convolution;
  const int first =
      static_cast<int>(blockIdx.x % pass.tile_blocks * kThreads + threadIdx.x) * Own::kWidth;
  // Early rows come last, so that the recurrence finds them in L2. But the very first tile may have
  // many histories to store, and must not be the straggler.
  const auto turn = static_cast<int>(blockIdx.x / pass.tile_blocks);
  const int number = turn == 0 ? 0 : pass.tiles - turn;
  const RowTile tile = pass.in_tiles ? find_tile(problem, number, pass.tiles) : RowTile{number, 0};
  const Sequence sequence = pass.in_tiles ? resolve_sequence(problem, tile.sequence)
                                          : screen_in_block(problem, tile.sequence);
  if (!tile.exists_in(sequence) || first >= convolution.channels ||
      (problem.screened == nullptr && log_faults(problem, sequence, tile.sequence) != 0)) {
    return;
  }
  const int64_t begin = tile.begin();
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
  const bool has_channels = first < convolution.channels;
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
  const int64_t tiles = pass.in_tiles ? count_tiles(problem) : problem.sequences;
  pass.tile_blocks = ceil_div(problem.serving.convolution.channels, kBlockChannels);
  const int64_t blocks = tiles * pass.tile_blocks;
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
                          bool in_tiles, const Queue& queue) {
  const Convolution& convolution = problem.serving.convolution;
  if (!convolution.present() || problem.sequences == 0) {
    return {};
  }
  const bool normalises = problem.l2_norm && !after.l2_norm;
  const Pass pass{.targets = {{after.q, after.k, after.v}, normalises, saves},
                  .starting_histories = problem.serving.resumes_token_state
                                            ? convolution.token_states
                                            : convolution.state,
                  .draft_histories = problem.serving.log.takes_tokens() ? convolution.state
                                                                        : convolution.token_states,
                  .tile_blocks = 0,
                  .tiles = 0,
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
