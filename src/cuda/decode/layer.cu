// The convolution and the gated norm as kernels of their own, around a prefill.
#include <algorithm>
#include <cstdint>

#include "core/drafts.hpp"
#include "cuda/decode/backend.hpp"
#include "cuda/decode/layer.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/screen/in_block.cuh"
#include "plan/step.hpp"

namespace deltarule::detail::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 32;
constexpr int kRowsInFlight = 8;

__device__ __forceinline__ InputChannel input_channel(const Problem& problem, int64_t batch,
                                                      int channel) {
  const int key_channels = problem.qk_heads * problem.key_dim;
  const int part = min(channel / key_channels, 2);
  const int within = channel - part * key_channels;
  const int width = part == 2 ? problem.value_dim : problem.key_dim;
  const TokenView& key_or_value = part == 1 ? problem.k : problem.v;
  return {channel, part == 0 ? problem.q : key_or_value, batch, within / width, within % width};
}

// A block covers kThreads groups of kWidth channels of one item, the channels changing fastest.
template <int kWidth>
struct ChannelWork {
  unsigned item;
  int channel;

  static DELTARULE_SHARED int blocks(const Problem& problem) {
    return ceil_div(problem.serving.convolution.channels, kThreads * kWidth);
  }
  explicit __device__ __forceinline__ ChannelWork(const Problem& problem)
      : item(blockIdx.x / blocks(problem)),
        channel(static_cast<int>(blockIdx.x % blocks(problem) * kThreads + threadIdx.x) * kWidth) {}
};

// Convolves every row as if each batch entry were one sequence that starts from zeros. A thread
// takes four aligned channels of type kDtype, or, if that is 0, one channel of any type.
template <int kDtype>
__global__ void __launch_bounds__(kThreads)
    convolve_rows(const __grid_constant__ Problem problem, void* convolved) {
  constexpr bool kVectorised = kDtype != 0;
  constexpr int kWidth = kVectorised ? 4 : 1;
  const Convolution& convolution = problem.serving.convolution;
  const ChannelWork<kWidth> work(problem);
  ptx::wait_for_prior_grid();
  if (work.channel >= convolution.channels) {
    return;
  }
  const auto tiles = static_cast<unsigned>(ceil_div<int64_t>(problem.tokens, kRowsPerThread));
  const int64_t batch = work.item / tiles;
  const int64_t first_row = int64_t{work.item % tiles} * kRowsPerThread;
  const int rows = static_cast<int>(min(problem.tokens - first_row, int64_t{kRowsPerThread}));
  const int dtype = kVectorised ? kDtype : problem.q.dtype;
  InputChannel channel = input_channel(problem, batch, work.channel);
  channel.first.dtype = dtype;
  const auto load = [&](int row, bool exists) {
    return RawFour<kVectorised>(channel.at(first_row + row), exists ? kWidth : 0);
  };
  Filter filters[kWidth];
  Taps inputs[kWidth];
#pragma unroll
  for (int index = 0; index < kWidth; ++index) {
    filters[index] = RawFilter(convolution, work.channel + index).values();
  }
  const auto push = [&](const Four& values) {
#pragma unroll
    for (int index = 0; index < kWidth; ++index) {
      inputs[index].push(values.at[index]);
    }
  };
#pragma unroll
  for (int row = 1 - kTaps; row < 0; ++row) {
    push(load(row, first_row > 0).values());
  }
  int64_t output = (batch * problem.tokens + first_row) * convolution.channels + work.channel;
#pragma unroll 1
  for (int base = 0; base < rows; base += kRowsInFlight) {
    RawFour<kVectorised> raw[kRowsInFlight];
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row) {
      raw[row] = load(base + row, base + row < rows);
    }
#pragma unroll
    for (int row = 0; row < kRowsInFlight; ++row, output += convolution.channels) {
      push(raw[row].values());
      const Four results = four_of([&](int index) {
        return filters[index % kWidth].apply(inputs[index % kWidth], convolution.weight.columns);
      });
      store_elements<kVectorised>(convolved, dtype, output, results,
                                  base + row < rows ? kWidth : 0);
    }
  }
}

// Redoes the first rows of each sequence, if `convolved` is given, and then updates its history.
__global__ void __launch_bounds__(kThreads)
    convolve_starts(const __grid_constant__ Problem problem, void* convolved) {
  const Convolution& convolution = problem.serving.convolution;
  const ChannelWork<1> work(problem);
  ptx::wait_for_prior_grid();
  const Sequence sequence = screen_in_block(problem, work.item);
  const bool has_bad_log =
      problem.screened == nullptr && log_faults(problem, sequence, work.item) != 0;
  if (sequence.skipped || has_bad_log || work.channel >= convolution.channels) {
    return;
  }
  const InputChannel channel = input_channel(problem, sequence.batch, work.channel);
  const int64_t first_row = sequence.batch * problem.tokens + sequence.first_row;
  const int rows = static_cast<int>(min(sequence.length, int64_t{kTaps - 1}));
  Taps history =
      ChannelStart(convolution, sequence, channel)
          .convolve(convolution, sequence, rows, [&](int token, float value) {
            if (convolved != nullptr) {
              store_element(convolved, problem.q.dtype,
                            (first_row + token) * convolution.channels + work.channel, value);
            }
          });
  if (sequence.write_slot < 0) {
    return;
  }
  if (sequence.length >= kTaps) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      history.push(
          RawScalar(channel.at(sequence.first_row + sequence.length - kTaps + tap)).value());
    }
  }
  store_history(convolution.state, sequence.write_slot, work.channel, history);
}

template <bool kVectorised>
__global__ void __launch_bounds__(kThreads) gate_rows(const __grid_constant__ Problem problem) {
  const auto tokens = static_cast<unsigned>(problem.tokens);
  const int warps = static_cast<int>(blockDim.x / 32);
  ptx::wait_for_prior_grid();
  for (int head = static_cast<int>(threadIdx.x / 32); head < problem.value_heads; head += warps) {
    const TokenPlace place{blockIdx.x / tokens, blockIdx.x % tokens, {head, head}};
    write_gated_norm<kVectorised>(problem, place, place.of(problem, problem.out));
  }
}

Grid grid_of(int64_t blocks) {
  return {.blocks = static_cast<unsigned>(blocks), .threads = kThreads, .overlaps_prior = true};
}

Status launch_starts(const Problem& problem, void* convolved, const Queue& queue) {
  const int64_t blocks = problem.sequences * ChannelWork<1>::blocks(problem);
  return blocks == 0 ? Status{}
                     : launch(convolve_starts, grid_of(blocks), queue, problem, convolved);
}

template <int kDtype>
Status launch_rows(const Problem& problem, int64_t tiles, void* convolved, const Queue& queue) {
  const int64_t blocks = tiles * ChannelWork < kDtype == 0 ? 1 : 4 > ::blocks(problem);
  return blocks == 0 ? Status{}
                     : launch(convolve_rows<kDtype>, grid_of(blocks), queue, problem, convolved);
}

}  // namespace

Status launch_convolution(const Problem& problem, void* convolved, const Queue& queue) {
  const int64_t tiles = problem.batch * ceil_div<int64_t>(problem.tokens, kRowsPerThread);
  if (std::max(tiles, problem.sequences) * ChannelWork<1>::blocks(problem) > INT32_MAX) {
    return {DELTARULE_UNSUPPORTED, "conv_weight: too many tokens and channels for one call"};
  }
  const auto narrow =
      problem.q.dtype == DELTARULE_BF16 ? launch_rows<DELTARULE_BF16> : launch_rows<DELTARULE_F16>;
  const auto vectorised = problem.q.dtype == DELTARULE_F32 ? launch_rows<DELTARULE_F32> : narrow;
  DELTARULE_TRY(
      (is_vectorised(problem) ? vectorised : launch_rows<0>)(problem, tiles, convolved, queue));
  return launch_starts(problem, convolved, queue);
}

Status launch_history_update(const Problem& problem, const Queue& queue) {
  return launch_starts(problem, nullptr, queue);
}

Status launch_gated_norm(const Problem& problem, const Queue& queue) {
  const int64_t rows = problem.batch * problem.tokens;
  const auto kernel = is_vectorised(problem) ? gate_rows<true> : gate_rows<false>;
  return rows == 0 ? Status{} : launch(kernel, grid_of(rows), queue, problem);
}

}  // namespace deltarule::detail::gpu
