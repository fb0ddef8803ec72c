// A thread's share of the convolution: a few channels of one sequence.
#pragma once

#include <cstdint>

#include "core/stages.hpp"
#include "cuda/layer/taps.cuh"
#include "cuda/ops/l2_norm.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu {

inline constexpr int kTileRows = 32;
inline constexpr int kRowsInFlight = 8;

struct ConvolvedViews {
  TokenView parts[3];  // q, k and v
  bool normalises;     // each warp's 128 channels of q and k, which are then fp16
  Saves saves;         // of those normalised q and k
};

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

  // The same for a whole tile of full-width filters. The next rows are always on their way.
  template <bool kNormalises>
  __device__ __forceinline__ void convolve_tile(const ConvolvedViews& targets,
                                                const Filter (&filters)[kWidth], Window& window,
                                                int64_t begin) const {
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
        raw[row] = load_next(done < kTileRows);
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
    void* data;
    int64_t offset;
    int64_t token_stride;

    __device__ __forceinline__ Cursor(const Channels& owner, const TokenView& view, int64_t token)
        : data(view.data),
          offset(
              owner.place_.offset(view, owner.sequence_.batch, owner.sequence_.first_row + token)),
          token_stride(view.token_stride) {}

    __device__ __forceinline__ void store(int dtype, const Four& values, float factor) {
      store_elements<kVectorised>(data, dtype, offset,
                                  four_of([&](int channel) { return values.at[channel] * factor; }),
                                  kWidth);
      offset += token_stride;
    }
  };

  // Where the results go.
  struct Output {
    Cursor results, saved;
    int dtype;
    int width;
    bool normalises;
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

    // Several at once, so that their sums over the warp overlap.
    template <int kRows>
    __device__ __forceinline__ void write_rows(const Four (&rows)[kRows]) {
      float factors[kRows];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        factors[row] = normalises ? inverse_norm(warp_sum(add_squares(0.0F, rows[row]))) : 1.0F;
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        results.store(dtype, rows[row], factors[row]);
      }
      if (normalises && saved.data != nullptr) {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          saved.store(DELTARULE_BF16, rows[row], saves_unit ? factors[row] : 1.0F);
        }
      }
    }
  };

  [[nodiscard]] __device__ __forceinline__ RawFour<kVectorised> load(int64_t token,
                                                                     bool exists) const {
    return {inputs_.from(token * token_stride_), exists ? kWidth : 0};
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
