// A thread's share of the convolution: a few channels of one sequence.
#pragma once

#include <cstdint>

#include "core/stages.hpp"
#include "cuda/layer/taps.cuh"
#include "cuda/layer/tiles.cuh"
#include "cuda/ops/l2_norm.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu {

inline constexpr int kRowsInFlight = 8;

struct ConvolvedViews {
  TokenView parts[3];  // q, k and v
  bool normalises;     // each warp's 128 channels of q and k, which are then fp16
  Saves saves;         // of those normalised q and k
};

// The sum over the warp of the value whose number is the lane's, modulo kCount. It has the bits of
// warp_sum.
template <int kCount, int kBit = 1>
__device__ __forceinline__ float scattered_sum(const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    return sum_lanes<kBit, 16>(values[0]);
  } else {
    const bool odd = (lane_index() & kBit) != 0;
    float halved[kCount / 2];
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const float kept = odd ? values[2 * pair + 1] : values[2 * pair];
      const float given = odd ? values[2 * pair] : values[2 * pair + 1];
      halved[pair] = kept + __shfl_xor_sync(kFullWarp, given, kBit);
    }
    return scattered_sum<kCount / 2, 2 * kBit>(halved);
  }
}

// Four aligned channels of type kDtype, or, if that is 0, one or four of any type and alignment.
template <int kDtype, int kChannels = 4>
class Channels {
 public:
  static constexpr bool kVectorised = kDtype != 0;
  static constexpr int kWidth = kChannels;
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

  // A history's view is copied, or each of its fields would be a load that waits for the last.
  __device__ __forceinline__ void load_history(Window& history) const {
    const HistoryPlace start = starting_history(problem_, sequence_, index_);
    if (start.view != nullptr) {
      load_taps(history, ChannelView(*start.view), start.offset, first_);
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
                           store_taps(window, ChannelView(*place.view), place.offset, first_);
                         });
  }

  // Convolves the tokens [begin, end), the first of which follows `window`.
  __device__ __forceinline__ void convolve_chain(const ConvolvedViews& targets,
                                                 const Filter (&filters)[kWidth], Window& window,
                                                 int64_t begin, int64_t end) const {
#pragma unroll 1
    for (int64_t base = begin; base < end; base += kRowsInFlight) {
      const auto rows = static_cast<int>(min(end - base, int64_t{kRowsInFlight}));
      RawFour<kVectorised> raw[kRowsInFlight];
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row) {
        raw[row] = load(base + row, row < rows);
      }
      Output output(*this, targets, base);
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row) {
        if (row < rows) {
          push(window, raw[row].values());
          output.write(filters, window);
        }
      }
    }
  }

  // Starts the tokens [begin, end) of a tile on their way. The lanes that share a line take a row
  // each.
  __device__ __forceinline__ void prefetch(int64_t begin, int64_t end) const {
    constexpr int kLineLanes = kDtype == DELTARULE_F32 ? 8 : 16;
#pragma unroll
    for (int row = 0; row < kTileRows; row += kLineLanes) {
      if (const int64_t token = begin + row + lane_index() % kLineLanes; token < end) {
        ptx::prefetch_l2(inputs_.from(token * token_stride_).data);
      }
    }
  }

  // The same for a whole tile of full-width filters. The next rows are always on their way.
  template <bool kNormalises>
  __device__ __forceinline__ void convolve_tile(const ConvolvedViews& targets,
                                                const Filter (&filters)[kWidth], Window& window,
                                                int64_t begin) const {
    RawFour<kVectorised> raw[kRowsInFlight];
    Row next = inputs_.from(begin * token_stride_);
    const auto load_next = [&] {
      const RawFour<kVectorised> row(next, kWidth);
      next.data = ptx::opaque(next.from(token_stride_).data);
      return row;
    };
#pragma unroll
    for (auto& row : raw) {
      row = load_next();
    }
    Output output(*this, targets, begin);
    output.dtype = kNormalises ? DELTARULE_F16 : kDtype;
    output.width = kTaps;
    output.normalises = kNormalises;
#pragma unroll 1
    for (int done = kRowsInFlight; done <= kTileRows; done += kRowsInFlight) {
      Four results[kRowsInFlight];
#pragma unroll
      for (int row = 0; row < kRowsInFlight; ++row) {
        push(window, raw[row].values());
        if (done < kTileRows) {
          raw[row] = load_next();
        }
        results[row] = output.convolve(filters, window);
      }
      output.write_rows(results);
    }
  }

  __device__ __forceinline__ void convolve_tree(const ConvolvedViews& targets,
                                                const Filter (&filters)[kWidth],
                                                const Window& history) const {
    Output output(*this, targets, 0);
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

  [[nodiscard]] __device__ __forceinline__ bool normalises(const ConvolvedViews& targets) const {
    return kWidth == 4 && targets.normalises && place_.part < 2;
  }

  // These channels of one tensor, token after token.
  struct Cursor {
    char* data;
    int64_t token_bytes;

    __device__ __forceinline__ Cursor(const Channels& owner, const TokenView& view, int64_t token) {
      const int64_t bytes = view.dtype == DELTARULE_F32 ? 4 : 2;
      const Sequence& sequence = owner.sequence_;
      data = static_cast<char*>(view.data) +
             owner.place_.offset(view, sequence.batch, sequence.first_row + token) * bytes;
      token_bytes = view.token_stride * bytes;
    }

    __device__ __forceinline__ void store(int dtype, const Four& values, float factor) {
      store_elements<kVectorised>(data, dtype, 0,
                                  four_of([&](int channel) { return values.at[channel] * factor; }),
                                  kWidth);
      data = ptx::opaque(data + token_bytes);
    }
  };

  // Where the results go.
  struct Output {
    Cursor results, saved;
    int dtype;
    int width;
    bool normalises;
    bool saves;
    bool saves_unit;

    __device__ __forceinline__ Output(const Channels& owner, const ConvolvedViews& targets,
                                      int64_t token)
        : results(owner, targets.parts[owner.place_.part], token),
          saved(owner,
                owner.place_.part == InputChannel::kQuery ? targets.saves.q : targets.saves.k,
                token),
          dtype(targets.parts[owner.place_.part].dtype),
          width(owner.convolution().weight.columns),
          normalises(owner.normalises(targets)),
          saves(targets.saves.q.present()),
          saves_unit(targets.saves.has_unit_keys) {}

    [[nodiscard]] __device__ __forceinline__ Four convolve(const Filter (&filters)[kWidth],
                                                           const Window& window) const {
      return four_of([&](int channel) {
        return filters[channel % kWidth].apply(window[channel % kWidth], width);
      });
    }
    __device__ __forceinline__ void write(const Filter (&filters)[kWidth], const Window& window) {
      write_rows({convolve(filters, window)});
    }

    // Several at once, so that they share the shuffles of their sums.
    template <int kRows>
    __device__ __forceinline__ void write_rows(const Four (&rows)[kRows]) {
      float factors[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        factors[row] = normalises ? add_squares(0.0F, rows[row]) : 1.0F;
      }
      if (normalises) {
        const float own = inverse_norm(scattered_sum(factors));
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          factors[row] = kRows > 1 ? __shfl_sync(kFullWarp, own, row) : own;
        }
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        results.store(dtype, rows[row], factors[row]);
      }
      if (normalises && saves) {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          saved.store(DELTARULE_BF16, rows[row], saves_unit ? factors[row] : 1.0F);
        }
      }
    }
  };

  [[nodiscard]] __device__ __forceinline__ int64_t token_stride() const { return token_stride_; }
  [[nodiscard]] __device__ __forceinline__ Row row(int64_t token) const {
    return inputs_.from(token * token_stride_);
  }
  [[nodiscard]] __device__ __forceinline__ RawFour<kVectorised> load(int64_t token,
                                                                     bool exists) const {
    return {row(token), exists ? kWidth : 0};
  }
  __device__ __forceinline__ static void push(Window& window, const Four& inputs) {
    for_each([&](int channel) { window[channel].push(inputs.at[channel]); });
  }

 private:
  [[nodiscard]] __device__ __forceinline__ const Convolution& convolution() const {
    return problem_.serving.convolution;
  }

  const Problem& problem_;
  const Sequence& sequence_;
  int64_t index_;
  int first_;
  InputChannel place_;
  Row inputs_;  // at the sequence's first row
  int64_t token_stride_;
};

}  // namespace deltarule::detail::gpu
