// The gradients of the convolution and the gated norm.
#include "cpu/backward/layer.hpp"

#include "cpu/convolution.hpp"
#include "cpu/simd/math.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

// Rows that each sum a term for every token. They move to float64 in blocks, so that the rounding
// does not grow with the tokens.
template <int kRows>
class TokenSums {
 public:
  explicit TokenSums(int count) : count_(count) {}

  void add(int row, int at, Floats term) { store(block_[row] + at, load(block_[row] + at) + term); }
  void end_token() {
    constexpr int kBlockTokens = 64;
    if (++tokens_ % kBlockTokens != 0) {
      return;
    }
    for (int row = 0; row < kRows; ++row) {
      for (int channel = 0; channel < count_; ++channel) {
        totals_[row][channel] += block_[row][channel];
        block_[row][channel] = 0;
      }
    }
  }
  [[nodiscard]] double total(int row, int channel) const {
    return totals_[row][channel] + block_[row][channel];
  }

 private:
  alignas(kCacheLine) Row block_[kRows] = {};
  double totals_[kRows][DELTARULE_MAX_HEAD_DIM] = {};
  int64_t tokens_ = 0;
  int count_;
};

// The derivative of x sigmoid(x).
DELTARULE_INLINE Floats silu_slope(Floats x, Floats sigmoid_x) {
  return sigmoid_x * multiply_add(x, 1.0F - sigmoid_x, broadcast(1.0F));
}

// out = n * weight * activation(gate), where n = x / sqrt(mean(x x) + epsilon). Turns `values` from
// x into its gradient, and `gates` likewise.
void norm_row_backward(const GatedNorm& norm, int count, const float* weights, float* d_out,
                       float* values, float* gates, TokenSums<1>& d_weight) {
  const float factor = inverse_rms(values, count, norm.epsilon);
  const bool is_silu = norm.activation == DELTARULE_NORM_SILU;
  Floats along{};  // d_n . n
  for (int at = 0; at < count; at += kLanes) {
    const Floats normed = load(values + at) * factor;
    const Floats raw = load(gates + at);
    const Floats opening = sigmoid(raw);
    const Floats d_gated = load(d_out + at) * (is_silu ? raw * opening : opening);
    const Floats slope = is_silu ? silu_slope(raw, opening) : opening * (1.0F - opening);
    store(gates + at, load(d_out + at) * normed * load(weights + at) * slope);
    d_weight.add(0, at, d_gated * normed);
    const Floats d_normed = d_gated * load(weights + at);
    along = multiply_add(d_normed, normed, along);
    store(values + at, normed);
    store(d_out + at, d_normed);
  }
  d_weight.end_token();
  const float mean = sum(along) / static_cast<float>(count);
  for (int at = 0; at < count; at += kLanes) {
    store(values + at, (load(d_out + at) - load(values + at) * mean) * factor);
  }
}

const TokenView& gradient_of(const Problem& problem, const Gradients& gradients,
                             const InputHead& head) {
  if (head.view == &problem.v) {
    return gradients.v;
  }
  return head.view == &problem.q ? gradients.q : gradients.k;
}

// The gradients of one head's inputs, while later tokens still add to them. Token t is row
// t % kTaps of a ring, and negative tokens are the history's.
class InputGradients {
 public:
  InputGradients(const TokenView& view, const LayerGradients& layer, const Sequence& sequence,
                 int64_t index, const InputHead& head)
      : view_(view), sequence_(sequence), head_(head) {
    clear(ring_, head.count);
    clear(history_, head.count);
    clear(final_history_, head.count);
    const ChannelView& given = layer.final_history;
    ChannelBlock(given, given.offset(index), head.first_channel, head.count).read(final_history_);
  }

  void add(int64_t token, int at, Floats term) {
    float* place = ring_[(token + kTaps) % kTaps] + at;
    store(place, load(place) + term);
  }

  // Stores a gradient that is complete, and frees its row.
  void finish(int64_t token) {
    float* row = ring_[(token + kTaps) % kTaps];
    const int64_t column = token + kTaps - sequence_.length;  // of the final history
    for (int at = 0; column >= 0 && at < head_.count; at += kLanes) {
      add(token, at, load(final_history_[column] + at));
    }
    if (token < 0 && sequence_.read_slot >= 0) {
      __builtin_memcpy(history_[kTaps + token], row, sizeof(float) * head_.count);
    } else if (token >= 0 && view_.present()) {
      store_row(view_.data, view_.dtype,
                sequence_.batch * view_.batch_stride +
                    (sequence_.first_row + token) * view_.token_stride +
                    head_.head * view_.head_stride,
                head_.count, row);
    }
    __builtin_memset(row, 0, sizeof(float) * round_up(head_.count, kLanes));
  }

  Row* history() { return history_; }

 private:
  alignas(kCacheLine) Row ring_[kTaps];
  alignas(kCacheLine) Row history_[kTaps];
  alignas(kCacheLine) Row final_history_[kTaps];
  const TokenView& view_;
  Sequence sequence_;
  InputHead head_;
};

constexpr int kBiasRow = kTaps;
using FilterSums = TokenSums<kTaps + 1>;

// convolved[t] = silu(bias + sum over the taps of weight[tap] * x[t - kTaps + 1 + tap])
void sequence_backward(const Filter& filter, const Inputs& inputs, int64_t length, int count,
                       const float* d_convolved, int64_t channels, InputGradients& d_inputs,
                       FilterSums& d_filter) {
  alignas(kCacheLine) Row window[kTaps];
  alignas(kCacheLine) Row d_result;
  inputs.read_path(-1, window);
  d_inputs.finish(-kTaps);  // no tap reaches it
  for (int64_t token = 0; token < length; ++token) {
    inputs.read(token, window[token % kTaps]);
    load_row(d_convolved, DELTARULE_F32, token * channels, count, d_result);
    for (int at = 0; at < count; at += kLanes) {
      const Floats total = filter.apply(window, token, at);
      const Floats d_total = load(d_result + at) * silu_slope(total, sigmoid(total));
      d_filter.add(kBiasRow, at, d_total);
      for (int tap = filter.first_tap(); tap < kTaps; ++tap) {
        d_filter.add(tap, at, d_total * load(window[(token + 1 + tap) % kTaps] + at));
        d_inputs.add(token + 1 - kTaps + tap, at, d_total * filter.weight(tap, at));
      }
    }
    d_filter.end_token();
    d_inputs.finish(token + 1 - kTaps);
  }
  for (int64_t token = length + 1 - kTaps; token < length; ++token) {
    d_inputs.finish(token);
  }
}

// The sums from `first_row` on are the last columns of a ChannelBlock.
void store_sums(const FilterSums& sums, int first_row, int rows, const ChannelView& view,
                const InputHead& head) {
  alignas(kCacheLine) Row columns[kTaps] = {};
  for (int row = 0; row < rows; ++row) {
    for (int channel = 0; channel < head.count; ++channel) {
      columns[kTaps - rows + row][channel] =
          static_cast<float>(sums.total(first_row + row, channel));
    }
  }
  ChannelBlock(view, 0, head.first_channel, head.count).write(columns);
}

}  // namespace

void gated_norm_backward(const Problem& problem, const TokenView& d_out, const TokenView& d_gate,
                         int32_t head, double* d_weight) {
  const GatedNorm& norm = problem.serving.norm;
  const int count = problem.value_dim;
  alignas(kCacheLine) Row weights;
  alignas(kCacheLine) Row d_results;
  alignas(kCacheLine) Row values;
  alignas(kCacheLine) Row gates;
  for (int at = 0; at < count; at += kLanes) {
    store(weights + at, broadcast(1.0F));
  }
  if (norm.weight.present()) {
    load_row(norm.weight.data, norm.weight.dtype, 0, count, weights);
  }
  TokenSums<1> sums(count);
  for (int64_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    for (int64_t row = sequence.first_row; row < sequence.first_row + sequence.length; ++row) {
      const auto read = [&](const TokenView& view, float* target) {
        load_row(view.data, view.dtype, view.offset(sequence.batch, row, head), count, target);
      };
      const auto write = [&](const TokenView& view, const float* source) {
        store_row(view.data, view.dtype, view.offset(sequence.batch, row, head), count, source);
      };
      read(d_out, d_results);
      read(problem.out, values);
      read(norm.gate, gates);
      norm_row_backward(norm, count, weights, d_results, values, gates, sums);
      write(problem.out, values);
      if (d_gate.present()) {
        write(d_gate, gates);
      }
    }
  }
  for (int channel = 0; channel < count; ++channel) {
    d_weight[channel] += sums.total(0, channel);
  }
}

void convolution_backward(const Problem& problem, const Gradients& gradients,
                          const LayerGradients& layer, int32_t head, const float* d_convolved) {
  const int64_t channels = problem.serving.convolution.channels;
  const InputHead own = input_head(problem, head);
  const Filter filter(problem.serving.convolution, own);
  FilterSums d_filter(own.count);
  for (int64_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    InputGradients d_inputs(gradient_of(problem, gradients, own), layer, sequence, index, own);
    if (!sequence.skipped) {
      const int64_t first_row = sequence.batch * problem.tokens + sequence.first_row;
      sequence_backward(filter, Inputs(problem, sequence, index, own), sequence.length, own.count,
                        d_convolved + first_row * channels + own.first_channel, channels, d_inputs,
                        d_filter);
    }
    ChannelBlock(layer.history, layer.history.offset(index), own.first_channel, own.count)
        .write(d_inputs.history());
  }
  store_sums(d_filter, 0, kTaps, layer.conv_weight, own);
  store_sums(d_filter, kBiasRow, 1, layer.conv_bias, own);
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
