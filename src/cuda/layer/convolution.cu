// The convolution as a pass of its own. A thread takes a few channels down one tile of a sequence's
// rows. That of the first tile reads the history, and so it alone may store the later ones.
#include <algorithm>
#include <cstdint>

#include "cuda/layer/backend.hpp"
#include "cuda/layer/taps.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/screen/in_block.cuh"
#include "plan/decode.hpp"

namespace deltarule::detail::gpu {
namespace {

using prefill::fused_sm90::FusedLayer;
using prefill::fused_sm90::kHistoryRows;

constexpr int kThreads = 128;
constexpr int kTileRows = 32;
constexpr int kRowsInFlight = 8;

struct Pass {
  TokenView targets[3];  // for q, k and v
  FusedLayer fused;
  int32_t channels;  // that are convolved: with `fused`, those of q and k
  int32_t tile_blocks;
  int32_t tiles;
  int32_t value_blocks;  // of each sequence, for `fused`
  bool in_tiles;         // otherwise a sequence is one tile
};

// A thread's channels of one sequence: four aligned ones of type kDtype, or, if that is 0, one
// channel of any type.
template <int kDtype>
class Channels {
 public:
  static constexpr bool kVectorised = kDtype != 0;
  static constexpr int kWidth = kVectorised ? 4 : 1;
  using Window = Taps[kWidth];

  __device__ __forceinline__ Channels(const Problem& problem, const Sequence& sequence,
                                      int64_t index, int first)
      : problem_(problem),
        sequence_(sequence),
        index_(index),
        first_(first),
        place_(InputChannel::number(problem, first)) {
    const TokenView& view = place_.view(problem);
    inputs_ = row_at(view.data, kVectorised ? kDtype : view.dtype,
                     place_.offset(view, sequence.batch, sequence.first_row));
    token_stride_ = view.token_stride;
  }

  template <typename Visit>
  __device__ __forceinline__ static void for_each(const Visit& visit) {
#pragma unroll
    for (int channel = 0; channel < kWidth; ++channel) {
      visit(channel);
    }
  }

  __device__ __forceinline__ void load_history(Window& history) const {
    const HistoryPlace start = starting_history(problem_, sequence_, index_);
    if (start.view != nullptr) {
      load_taps(history, *start.view, start.offset, first_);
    }
  }

  // The inputs that end in `token`, along its branch of a tree.
  __device__ __forceinline__ void load_path(Window& window, int64_t token,
                                            const Window& history) const {
#pragma unroll
    for (int tap = kTaps - 1; tap >= 0; --tap, token = parent_of(problem_, index_, token)) {
      const Four inputs = load(token, token >= 0).values();
      for_each([&](int channel) {
        window[channel].at[tap] =
            token >= 0 ? inputs.at[channel] : earlier_input(history[channel], token);
      });
    }
  }

  __device__ __forceinline__ void store_histories(const Window& history) const {
    for_stored_histories(problem_, sequence_, index_,
                         [&](int64_t token, const HistoryPlace& place) {
                           Window window;
                           load_path(window, token, history);
                           store_taps(window, *place.view, place.offset, first_);
                         });
  }

  // Convolves the tokens [begin, end), the first of which follows `window`.
  __device__ __forceinline__ void convolve_chain(const Pass& pass, const Filter (&filters)[kWidth],
                                                 Window& window, int64_t begin, int64_t end) const {
#pragma unroll 1
    for (int64_t base = begin; base < end; base += kRowsInFlight) {
      const auto rows = static_cast<int>(min(end - base, int64_t{kRowsInFlight}));
      RawFour<kVectorised> raw[kRowsInFlight];
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row) {
        raw[row] = load(base + row, row < rows);
      }
      Output output(*this, pass, base);
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row) {
        if (row < rows) {
          push(window, raw[row].values());
          output.write(filters, window);
        }
      }
    }
  }

  // The same for a whole tile of full-width filters, into the inputs' own type. The next rows
  // are always on their way.
  __device__ __forceinline__ void convolve_tile(const Pass& pass, const Filter (&filters)[kWidth],
                                                Window& window, int64_t begin) const {
    RawFour<kVectorised> raw[kRowsInFlight];
    Row next = inputs_.from(begin * token_stride_);
    const auto load_next = [&](bool exists) {
      const RawFour<kVectorised> row(next, exists ? kWidth : 0);
      next = next.from(token_stride_);
      return row;
    };
#pragma unroll
    for (auto& row : raw) {
      row = load_next(true);
    }
    Output output(*this, pass, begin);
    output.dtype = kDtype;
    output.width = kTaps;
#pragma unroll 1
    for (int done = kRowsInFlight; done <= kTileRows; done += kRowsInFlight) {
#pragma unroll
      for (auto& row : raw) {
        push(window, row.values());
        row = load_next(done < kTileRows);
        output.write(filters, window);
      }
    }
  }

  __device__ __forceinline__ void convolve_tree(const Pass& pass, const Filter (&filters)[kWidth],
                                                const Window& history) const {
    Output output(*this, pass, 0);
#pragma unroll 1
    for (int64_t token = 0; token < sequence_.length; ++token) {
      Window window;
      load_path(window, token, history);
      output.write(filters, window);
    }
  }

  __device__ __forceinline__ void load_halo(Window& window, int64_t token) const {
#pragma unroll
    for (int back = kTaps - 1; back > 0; --back) {
      push(window, load(token - back, true).values());
    }
  }

 private:
  // Where the results go, token after token.
  struct Output {
    void* data;
    int dtype;
    int width;
    int64_t offset;
    int64_t token_stride;

    __device__ __forceinline__ Output(const Channels& owner, const Pass& pass, int64_t token) {
      const TokenView& view = pass.targets[owner.place_.part];
      data = view.data;
      dtype = pass.targets[0].dtype;
      width = owner.convolution().weight.columns;
      offset = owner.place_.offset(view, owner.sequence_.batch, owner.sequence_.first_row + token);
      token_stride = view.token_stride;
    }
    __device__ __forceinline__ void write(const Filter (&filters)[kWidth], const Window& window) {
      const Four results = four_of([&](int channel) {
        return filters[channel % kWidth].apply(window[channel % kWidth], width);
      });
      store_elements<kVectorised>(data, dtype, offset, results, kWidth);
      offset += token_stride;
    }
  };

  [[nodiscard]] __device__ __forceinline__ const Convolution& convolution() const {
    return problem_.serving.convolution;
  }
  [[nodiscard]] __device__ __forceinline__ RawFour<kVectorised> load(int64_t token,
                                                                     bool exists) const {
    return {inputs_.from(token * token_stride_), exists ? kWidth : 0};
  }
  __device__ __forceinline__ static void push(Window& window, const Four& inputs) {
    for_each([&](int channel) { window[channel].push(inputs.at[channel]); });
  }

  const Problem& problem_;
  const Sequence& sequence_;
  int64_t index_;
  int first_;
  InputChannel place_;
  Row inputs_;  // at the sequence's first row
  int64_t token_stride_;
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
template <int kDtype>
__device__ __forceinline__ void hand_over_values(const Problem& problem, const Pass& pass,
                                                 int index, int first) {
  using Own = Channels<kDtype>;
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

template <int kDtype>
__global__ void __launch_bounds__(kThreads, 5)
    convolution_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  using Own = Channels<kDtype>;
  const auto first_channel = [](unsigned block) {
    return static_cast<int>(block * kThreads + threadIdx.x) * Own::kWidth;
  };
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  // The first rows come last, so that the recurrence finds them in L2.
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  if (const unsigned tile_blocks = pass.tiles * pass.tile_blocks; block >= tile_blocks) {
    hand_over_values<kDtype>(problem, pass,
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
  const int64_t end = pass.in_tiles ? min(begin + kTileRows, sequence.length) : sequence.length;
  if (problem.serving.parents.present()) {
    channels.convolve_tree(pass, filters, window);
  } else if (Own::kVectorised && pass.in_tiles && end - begin == kTileRows &&
             convolution.weight.columns == kTaps) {
    channels.convolve_tile(pass, filters, window, begin);
  } else {
    channels.convolve_chain(pass, filters, window, begin, end);
  }
}

template <int kDtype>
Status launch_for(const Problem& problem, Pass pass, const Queue& queue) {
  constexpr int32_t kBlockChannels = kThreads * Channels<kDtype>::kWidth;
  int64_t tiles = problem.sequences;
  if (pass.in_tiles) {
    tiles = problem.cu_seqlens.present()
                ? problem.tokens / kTileRows + problem.sequences
                : ceil_div<int64_t>(problem.tokens, kTileRows) * problem.sequences;
  }
  pass.tile_blocks = ceil_div(pass.channels, kBlockChannels);
  pass.value_blocks =
      ceil_div(problem.serving.convolution.channels - pass.channels, kBlockChannels);
  const int64_t blocks = tiles * pass.tile_blocks + problem.sequences * pass.value_blocks;
  if (blocks > INT32_MAX) {
    return {DELTARULE_UNSUPPORTED, "conv_weight: too many tokens and channels for one call"};
  }
  pass.tiles = static_cast<int32_t>(tiles);
  return launch(
      convolution_kernel<kDtype>,
      {.blocks = static_cast<unsigned>(blocks), .threads = kThreads, .overlaps_prior = true}, queue,
      problem, pass);
}

}  // namespace

Status launch_convolution(const Problem& problem, const Convolved& convolved, bool in_tiles,
                          const FusedLayer& fused, const Queue& queue) {
  if (problem.sequences == 0) {
    return {};
  }
  const Problem after = with_convolved_inputs(problem, convolved);
  const int64_t channels =
      fused.filters != nullptr ? convolved.channels(problem) : problem.serving.convolution.channels;
  const Pass pass{.targets = {after.q, after.k, after.v},
                  .fused = fused,
                  .channels = static_cast<int32_t>(channels),
                  .tile_blocks = 0,
                  .tiles = 0,
                  .value_blocks = 0,
                  .in_tiles = in_tiles};
  const auto narrow =
      problem.q.dtype == DELTARULE_BF16 ? launch_for<DELTARULE_BF16> : launch_for<DELTARULE_F16>;
  const auto vectorised = problem.q.dtype == DELTARULE_F32 ? launch_for<DELTARULE_F32> : narrow;
  return (is_vectorised(problem) ? vectorised : launch_for<0>)(problem, pass, queue);
}

}  // namespace deltarule::detail::gpu
