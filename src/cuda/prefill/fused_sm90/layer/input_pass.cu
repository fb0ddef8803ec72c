// The pass before the fused layer. It convolves and normalises q and k, stores every history, and
// fills the tables of FusedLayer.
#include <cstdint>

#include "cuda/layer/backend.hpp"
#include "cuda/layer/channels.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {
namespace {

using Quad = Channels<DELTARULE_BF16>;

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kBlockChannels = kThreads * Quad::kWidth;
static_assert(32 * Quad::kWidth == kHeadDim);

// The blocks that read a history convolve this many rows after it. The tiles start that much later,
// and so need none.
constexpr int kOpeningRows = kRowsInFlight;

// The grid has the blocks for v's filters, then those for the histories, then those for the tiles.
struct InputPass {
  ConvolvedViews targets;
  FusedLayer layer;
  int32_t key_channels;  // of q and k together
  int32_t value_channels;
  int32_t filter_blocks;
  int32_t history_blocks;  // of each sequence
  int32_t tile_blocks;     // of each tile
  int32_t tiles;
};

// A warp's head of one tile, after the kTaps rows that come before it. All of it is asked for at
// once, which takes no registers.
class StagedTile {
 public:
  __device__ __forceinline__ static void fetch(const Quad& channels, int64_t begin, int count) {
    // Half of the lanes copy each row.
    const int half = lane_index() / 16;
    const int unit = lane_index() % 16;
    Row source = channels.row(begin - kTaps + half).from(8 * unit - Quad::kWidth * lane_index());
    const uint32_t place = ptx::shared_address(&rows()[half][2 * unit]);
#pragma unroll
    for (int row = -kTaps; row < kTileRows; row += 2) {
      const bool exists = row + half < count;
      ptx::copy_async_16(place + (row + kTaps) * sizeof(rows()[0]), source.data, exists ? 16 : 0);
      source = source.from(2 * channels.token_stride());
      if (row > 0 && (row + 2) % kRowsInFlight == 0) {
        ptx::commit_copies();
      }
    }
  }

  // For kRowsInFlight more rows.
  __device__ __forceinline__ static void wait() {
    ptx::wait_copies<kTileRows / kRowsInFlight - 1>();
    ptx::commit_copies();
    __syncwarp();
  }
  [[nodiscard]] __device__ __forceinline__ static Four at(int row) {
    const uint2 bits = rows()[kTaps + row][lane_index()];
    const float2 low = unpack<Bf16>(bits.x);
    const float2 high = unpack<Bf16>(bits.y);
    return {{low.x, low.y, high.x, high.y}};
  }

 private:
  using Rows = uint2[kTaps + kTileRows][32];

  __device__ __forceinline__ static Rows& rows() {
    __shared__ __align__(16) Rows staged[kWarps];
    return staged[warp_index()];
  }
};

// Scalar gates, whose activations would not fit the layer's instruction cache. A tile's warps take
// its heads in turn, and a lane takes a row.
__device__ __forceinline__ void activate_gates(const Problem& problem, const InputPass& pass,
                                               const Sequence& sequence, int64_t begin, int part) {
  static_assert(kTileRows == 32);
  // Lanes past the end repeat the last row.
  const int64_t row = sequence.first_row + min(begin + lane_index(), sequence.length - 1);
#pragma unroll 1
  for (int head = part * kWarps + warp_index(); head < problem.value_heads;
       head += pass.tile_blocks * kWarps) {
    const auto load = [&](const TokenView& view) {
      return RawScalar(row_at(view.data, view.dtype, view.offset(sequence.batch, row, head)));
    };
    const auto load_parameter = [&](const ParameterView& view) {
      return RawScalar(row_at(view.data, view.dtype, problem.g.head_of(head) * view.head_stride));
    };
    const RawScalar g = load(problem.g);
    const RawScalar beta = load(problem.beta);
    const RawScalar a_log = load_parameter(problem.a_log);
    const RawScalar dt_bias = load_parameter(problem.dt_bias);
    auto* pairs = reinterpret_cast<float2*>(pass.layer.gates);
    pairs[(sequence.batch * problem.value_heads + head) * problem.tokens + row] = {
        log_decay(problem, g.value(), gate_rate(a_log.value()), dt_bias.value()),
        problem.beta.present() ? erase_gate(problem, beta.value()) : 1.0F};
  }
}

// `count` tokens from `begin` on.
__device__ __forceinline__ void convolve_rows(const Problem& problem, const InputPass& pass,
                                              const Quad& channels, int first, int64_t begin,
                                              int count) {
  // A warp's loads return in order, so these must not queue behind the rows.
  Filter filters[Quad::kWidth];
  load_filters(filters, problem.serving.convolution, first);
  StagedTile::fetch(channels, begin, count);
  Quad::Window window;
  StagedTile::wait();
#pragma unroll
  for (int row = 1 - kTaps; row < 0; ++row) {
    Quad::push(window, StagedTile::at(row));
  }
  Quad::Output output(channels, pass.targets, begin);
  output.dtype = DELTARULE_F16;
  output.normalises = true;
  int done = 0;
#pragma unroll 1
  for (; output.width == kTaps && done + kRowsInFlight <= count; done += kRowsInFlight) {
    Four results[kRowsInFlight];
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      Quad::push(window, StagedTile::at(done + row));
      results[row] = four_of([&](int at) { return filters[at].apply(window[at], kTaps); });
    }
    output.write_rows(results);
    StagedTile::wait();
  }
  ptx::wait_copies<0>();
  __syncwarp();
#pragma unroll 1
  for (; done < count; ++done) {
    Quad::push(window, StagedTile::at(done));
    output.write(filters, window);
  }
}

__device__ __forceinline__ void run_tile(const Problem& problem, const InputPass& pass, int block) {
  const int part = block % pass.tile_blocks;
  const int first = part * kBlockChannels + thread_index() * Quad::kWidth;
  ptx::prefetch_l2(
      taps_of(problem.serving.convolution.weight, 0, min(first, pass.key_channels)).data);
  // Early rows come last, so that the recurrence finds them in L2.
  const RowTile tile = find_tile(problem, pass.tiles - 1 - block / pass.tile_blocks, pass.tiles);
  const Sequence sequence = resolve_sequence(problem, tile.sequence);
  if (!tile.exists_in(sequence)) {
    return;
  }
  if (pass.layer.gates != nullptr && sequence.length > 0) {
    activate_gates(problem, pass, sequence, tile.begin(), part);
  }
  if (const int64_t begin = tile.begin() + kOpeningRows;
      begin < sequence.length && first < pass.key_channels) {
    convolve_rows(problem, pass, Quad(problem, sequence, tile.sequence, first), first, begin,
                  static_cast<int>(min(sequence.length - begin, int64_t{kTileRows})));
  }
}

__device__ __forceinline__ void copy_value_filter(const Problem& problem, const InputPass& pass,
                                                  int channel) {
  const ChannelView& norm = problem.serving.norm.weight;
  const RawFilter raw(problem.serving.convolution, pass.key_channels + channel);
  const RawScalar norm_weight(row_at(norm.data, norm.dtype, channel % kHeadDim));
  const Filter filter = raw.values();
  float* column = pass.layer.filters + channel;
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    column[tap * pass.value_channels] = 0.5F * filter.weights.at[tap];
  }
  column[FusedLayer::kBiasRow * pass.value_channels] = 0.5F * filter.bias;
  column[FusedLayer::kNormRow * pass.value_channels] = norm.present() ? norm_weight.value() : 1.0F;
}

__device__ __forceinline__ void open_sequence(const Problem& problem, const InputPass& pass,
                                              int index, int first) {
  const Convolution& convolution = problem.serving.convolution;
  const Sequence sequence = resolve_sequence(problem, index);
  if (sequence.skipped || first >= convolution.channels) {
    return;
  }
  const Quad channels(problem, sequence, index, first);
  const int64_t end = min(sequence.length, int64_t{kOpeningRows});
  channels.prefetch(0, end);
  Quad::Window history;
  channels.load_history(history);
  channels.store_histories(history);
  if (first < pass.key_channels) {
    Filter filters[Quad::kWidth];
    load_filters(filters, convolution, first);
    channels.convolve_chain(pass.targets, filters, history, 0, end);
    return;
  }
  float* rows = pass.layer.histories + int64_t{index} * kHistoryRows * pass.value_channels +
                (first - pass.key_channels);
#pragma unroll
  for (int row = 0; row < kHistoryRows; ++row) {
    // Its zero weight would not hide a NaN that lies outside the width.
    const bool counts = row >= kTaps - convolution.weight.columns;
    store_four(rows + row * pass.value_channels,
               four_of([&](int channel) { return counts ? history[channel].at[row + 1] : 0.0F; }));
  }
}

__global__ void __launch_bounds__(kThreads, 5)
    layer_input_kernel(const __grid_constant__ Problem problem,
                       const __grid_constant__ InputPass pass) {
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  const int history = static_cast<int>(blockIdx.x) - pass.filter_blocks;
  const int keys = history - static_cast<int>(problem.sequences) * pass.history_blocks;
  if (keys >= 0) {
    run_tile(problem, pass, keys);
  } else if (history >= 0) {
    open_sequence(problem, pass, history / pass.history_blocks,
                  history % pass.history_blocks * kBlockChannels + thread_index() * Quad::kWidth);
  } else {
    copy_value_filter(problem, pass, static_cast<int>(blockIdx.x) * kThreads + thread_index());
  }
}

}  // namespace

Status launch_input_pass(const Problem& problem, const Problem& after, const Saves& saves,
                         const FusedLayer& layer, const Queue& queue) {
  static_assert(kThreads == kHeadDim);
  const int32_t key_channels = 2 * problem.qk_heads * kHeadDim;
  const int32_t value_channels = problem.value_heads * kHeadDim;
  const int64_t tiles = count_tiles(problem);
  const InputPass pass{.targets = {{after.q, after.k, after.v}, true, saves},
                       .layer = layer,
                       .key_channels = key_channels,
                       .value_channels = value_channels,
                       .filter_blocks = problem.value_heads,
                       .history_blocks = ceil_div(key_channels + value_channels, kBlockChannels),
                       .tile_blocks = ceil_div(key_channels, kBlockChannels),
                       .tiles = static_cast<int32_t>(tiles)};
  // accepts_layer keeps this within 31 bits.
  const int64_t blocks =
      pass.filter_blocks + problem.sequences * pass.history_blocks + tiles * pass.tile_blocks;
  return gpu::launch(
      layer_input_kernel,
      {.blocks = static_cast<unsigned>(blocks), .threads = kThreads, .overlaps_prior = true}, queue,
      problem, pass);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
