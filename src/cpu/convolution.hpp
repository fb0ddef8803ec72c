// What the short convolution and its backward read: a head's weights, inputs and history.
#pragma once

#include "core/histories.hpp"
#include "cpu/simd/convert.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

inline constexpr int kTaps = DELTARULE_MAX_CONV_WIDTH;

using Row = float[DELTARULE_MAX_HEAD_DIM];

// Some channels of a ChannelView, `offset` elements in. Its columns are the last of kTaps rows.
class ChannelBlock {
 public:
  ChannelBlock(const ChannelView& view, int64_t offset, int first_channel, int count)
      : view_(view), first_(offset + first_channel * view.channel_stride), count_(count) {}

  void read(Row* rows) const {
    if (is_interleaved()) {
      alignas(kCacheLine) float block[kTaps * DELTARULE_MAX_HEAD_DIM];
      load_row(view_.data, view_.dtype, first_, count_ * view_.columns, block);
      each_interleaved(block, rows, [](float packed, float& element) { element = packed; });
      return;
    }
    for (int column = 0; column < view_.columns; ++column) {
      float* row = rows[kTaps - view_.columns + column];
      if (view_.channel_stride == 1) {
        load_row(view_.data, view_.dtype, offset(0, column), count_, row);
        continue;
      }
      for (int channel = 0; channel < count_; ++channel) {
        row[channel] = load_element(view_.data, view_.dtype, offset(channel, column));
      }
    }
  }

  void write(Row* rows) const {
    if (is_interleaved()) {
      alignas(kCacheLine) float block[kTaps * DELTARULE_MAX_HEAD_DIM];
      each_interleaved(block, rows, [](float& packed, float element) { packed = element; });
      store_row(view_.data, view_.dtype, first_, count_ * view_.columns, block);
      return;
    }
    for (int column = 0; column < view_.columns; ++column) {
      const float* row = rows[kTaps - view_.columns + column];
      if (view_.channel_stride == 1) {
        store_row(view_.data, view_.dtype, offset(0, column), count_, row);
        continue;
      }
      for (int channel = 0; channel < count_; ++channel) {
        alignas(kCacheLine) const float element[kLanes] = {row[channel]};
        store_row(view_.data, view_.dtype, offset(channel, column), 1, element);
      }
    }
  }

 private:
  [[nodiscard]] int64_t offset(int channel, int column) const {
    return first_ + channel * view_.channel_stride + column * view_.column_stride;
  }
  [[nodiscard]] bool is_interleaved() const {
    return view_.columns >= kTaps - 1 && view_.column_stride == 1 &&
           view_.channel_stride == view_.columns;
  }

  // A constant count of columns lets the compiler shuffle whole vectors.
  template <int kColumns, typename Move>
  void each_of(float* __restrict block, Row* __restrict rows, Move move) const {
    const int count = count_;
    for (int channel = 0; channel < count; ++channel) {
      for (int column = 0; column < kColumns; ++column) {
        move(block[channel * kColumns + column], rows[kTaps - kColumns + column][channel]);
      }
    }
  }
  template <typename Move>
  void each_interleaved(float* block, Row* rows, Move move) const {
    if (view_.columns == kTaps) {
      each_of<kTaps>(block, rows, move);
    } else {
      each_of<kTaps - 1>(block, rows, move);
    }
  }

  const ChannelView& view_;
  int64_t first_;
  int count_;
};

// One head of q, k or v.
struct InputHead {
  const TokenView* view;
  int head;
  int first_channel;
  int count;
};

inline InputHead input_head(const Problem& problem, int head) {
  if (head < 2 * problem.qk_heads) {
    return {head < problem.qk_heads ? &problem.q : &problem.k, head % problem.qk_heads,
            head * problem.key_dim, problem.key_dim};
  }
  const int value_head = head - 2 * problem.qk_heads;
  return {&problem.v, value_head,
          2 * problem.qk_heads * problem.key_dim + value_head * problem.value_dim,
          problem.value_dim};
}

inline void clear(Row* rows, int count) {
  for (int tap = 0; tap < kTaps; ++tap) {
    __builtin_memset(rows[tap], 0, sizeof(float) * round_up(count, kLanes));
  }
}

// One head's inputs, and the history before them.
class Inputs {
 public:
  Inputs(const Problem& problem, const Sequence& sequence, int64_t index, const InputHead& head)
      : problem_(problem),
        head_(head),
        index_(index),
        first_(sequence.batch * head.view->batch_stride +
               sequence.first_row * head.view->token_stride + head.head * head.view->head_stride) {
    clear(history_, head.count);
    if (const HistoryPlace start = starting_history(problem, sequence, index); start.view) {
      ChannelBlock(*start.view, start.offset, head.first_channel, head.count).read(history_);
    }
  }

  [[nodiscard]] int64_t offset(int64_t token) const {
    return first_ + token * head_.view->token_stride;
  }

  // Negative tokens are the history's.
  void read(int64_t token, float* row) const {
    if (token < 0) {
      __builtin_memcpy(row, history_[kTaps + token], sizeof(float) * round_up(head_.count, kLanes));
    } else {
      load_row(head_.view->data, head_.view->dtype, offset(token), head_.count, row);
    }
  }

  // The kTaps inputs that end in `token`, along its branch of a tree. Tap t is row t + turn.
  void read_path(int64_t token, Row* rows, int64_t turn = 0) const {
    for (int tap = kTaps - 1; tap >= 0; --tap, token = parent_of(problem_, index_, token)) {
      read(token, rows[(tap + turn) % kTaps]);
    }
  }

 private:
  alignas(kCacheLine) Row history_[kTaps];
  const Problem& problem_;
  InputHead head_;
  int64_t index_;
  int64_t first_;
};

// One head's weights and bias.
class Filter {
 public:
  Filter(const Convolution& convolution, const InputHead& head)
      : first_tap_(kTaps - convolution.weight.columns) {
    clear(weights_, head.count);
    clear(biases_, head.count);
    ChannelBlock(convolution.weight, 0, head.first_channel, head.count).read(weights_);
    ChannelBlock(convolution.bias, 0, head.first_channel, head.count).read(biases_);
  }

  // A narrow filter has only the last taps.
  [[nodiscard]] int first_tap() const { return first_tap_; }
  [[nodiscard]] Floats weight(int tap, int at) const { return load(weights_[tap] + at); }

  // The sum for `token`, before its activation. `window` is a ring: token t is row t % kTaps.
  [[nodiscard]] Floats apply(const Row* window, int64_t token, int at) const {
    Floats total = load(biases_[kTaps - 1] + at);
    for (int tap = first_tap_; tap < kTaps; ++tap) {
      total = multiply_add(weight(tap, at), load(window[(token + 1 + tap) % kTaps] + at), total);
    }
    return total;
  }

 private:
  alignas(kCacheLine) Row weights_[kTaps];
  alignas(kCacheLine) Row biases_[kTaps];
  int first_tap_;
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
