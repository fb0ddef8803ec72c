// Moves the taps of one channel or of four, as vectors along whichever axis is contiguous.
#pragma once

#include <cstdint>

#include "cuda/ops/convolution.cuh"

namespace deltarule::detail::gpu {

enum class Contiguous : uint8_t { kChannels, kColumns, kNeither };

// For four channels from a multiple of four on, `offset` elements into a view.
__device__ __forceinline__ Contiguous vector_axis(const ChannelView& view, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(row_at(view.data, view.dtype, offset).data);
  if ((address & (view.dtype == DELTARULE_F32 ? 15U : 7U)) != 0) {
    return Contiguous::kNeither;
  }
  if (view.channel_stride == 1 && (view.columns == 1 || view.column_stride % 4 == 0)) {
    return Contiguous::kChannels;
  }
  const bool whole = view.columns == kTaps && view.column_stride == 1;
  return whole && view.channel_stride % 4 == 0 ? Contiguous::kColumns : Contiguous::kNeither;
}

template <int kWidth>
__device__ __forceinline__ void load_taps(Taps (&taps)[kWidth], const ChannelView& view,
                                          int64_t offset, int first) {
  const Contiguous axis = kWidth == 4 ? vector_axis(view, offset) : Contiguous::kNeither;
  const Row row = taps_of(view, offset, first);
  if (axis == Contiguous::kNeither) {
#pragma unroll
    for (int channel = 0; channel < kWidth; ++channel) {
      taps[channel] = RawTaps(view, row.from(channel * view.channel_stride), true).values();
    }
    return;
  }
  const bool by_tap = axis == Contiguous::kChannels;
  RawFour<true> raw[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    raw[index] = {row.from(index * (by_tap ? view.column_stride : view.channel_stride)),
                  index >= kTaps - view.columns ? 4 : 0};
  }
  Four rows[4];
  with_constant_dtype(view.dtype, [&](int dtype) {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      rows[index] = raw[index].values(dtype);
    }
  });
#pragma unroll
  for (int cell = 0; cell < kWidth * kTaps; ++cell) {
    const int channel = cell / kTaps;
    const int tap = cell % kTaps;
    taps[channel].at[tap] = by_tap ? rows[tap].at[channel] : rows[channel].at[tap];
  }
}

template <int kWidth>
__device__ __forceinline__ void store_taps(const Taps (&taps)[kWidth], const ChannelView& view,
                                           int64_t offset, int first) {
  const Contiguous axis = kWidth == 4 ? vector_axis(view, offset) : Contiguous::kNeither;
  if (axis == Contiguous::kNeither) {
#pragma unroll
    for (int channel = 0; channel < kWidth; ++channel) {
      store_history(view, offset, first + channel, taps[channel]);
    }
    return;
  }
  const bool by_tap = axis == Contiguous::kChannels;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const Four values = four_of([&](int other) {
      return by_tap ? taps[other % kWidth].at[index] : taps[index % kWidth].at[other];
    });
    store_elements<true>(view.data, view.dtype,
                         first_tap(view, offset, first) +
                             index * (by_tap ? view.column_stride : view.channel_stride),
                         values, index >= kTaps - view.columns ? 4 : 0);
  }
}

template <int kWidth>
__device__ __forceinline__ void load_filters(Filter (&filters)[kWidth],
                                             const Convolution& convolution, int first) {
  RawScalar biases[kWidth];
  if (convolution.bias.present()) {
#pragma unroll
    for (int channel = 0; channel < kWidth; ++channel) {
      biases[channel] = RawScalar(FilterRows(convolution, first + channel).bias);
    }
  }
  Taps weights[kWidth];
  load_taps(weights, convolution.weight, 0, first);
#pragma unroll
  for (int channel = 0; channel < kWidth; ++channel) {
    filters[channel] = {weights[channel], biases[channel].value()};
  }
}

}  // namespace deltarule::detail::gpu
