// The short convolution and the gated norm.
#include "cpu/convolution.hpp"
#include "cpu/serving/kernels.hpp"
#include "cpu/simd/math.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

constexpr int kRowsFetchedAhead = 8;

void fetch_row(const TokenView& view, int64_t offset, int count) {
  const int bytes = element_bytes(view.dtype);
  for (int byte = 0; byte < count * bytes; byte += kCacheLine) {
    __builtin_prefetch(static_cast<const char*>(view.data) + offset * bytes + byte);
  }
}

}  // namespace

void convolve_head(const Problem& problem, int64_t index, int32_t head, const Problem& convolved) {
  const Sequence sequence = resolve_sequence(problem, index);
  if (sequence.skipped) {
    return;
  }
  const InputHead own = input_head(problem, head);
  const int count = own.count;
  alignas(kCacheLine) Row window[kTaps];
  const Filter filter(problem.serving.convolution, own);
  const Inputs inputs(problem, sequence, index, own);

  const TokenView& target = *input_head(convolved, head).view;
  int64_t output = sequence.batch * target.batch_stride + sequence.first_row * target.token_stride +
                   own.head * target.head_stride;
  for (int64_t token = 0; token < sequence.length; ++token, output += target.token_stride) {
    if (token + kRowsFetchedAhead < sequence.length) {
      fetch_row(*own.view, inputs.offset(token + kRowsFetchedAhead), count);
    }
    if (token == 0 || parent_of(problem, index, token) != token - 1) {
      inputs.read_path(token, window, token + 1);
    } else {
      inputs.read(token, window[token % kTaps]);
    }
    alignas(kCacheLine) Row result;
    for (int at = 0; at < count; at += kLanes) {
      const Floats total = filter.apply(window, token, at);
      store(result + at, total * sigmoid(total));
    }
    store_row(target.data, target.dtype, output, count, result);
  }

  for_stored_histories(problem, sequence, index, [&](int64_t token, const HistoryPlace& place) {
    inputs.read_path(token, window);
    ChannelBlock(*place.view, place.offset, own.first_channel, count).write(window);
  });
}

void gate_rows(const Problem& problem, int64_t begin, int64_t end) {
  const GatedNorm& norm = problem.serving.norm;
  const int count = problem.value_dim;
  alignas(kCacheLine) Row weights;
  alignas(kCacheLine) Row values;
  alignas(kCacheLine) Row gates;
  if (norm.weight.present()) {
    load_row(norm.weight.data, norm.weight.dtype, 0, count, weights);
  }
  for (int64_t item = begin; item < end; ++item) {
    const auto head = static_cast<int32_t>(item % problem.value_heads);
    const int64_t row = item / problem.value_heads % problem.tokens;
    const int64_t batch = item / problem.value_heads / problem.tokens;
    const int64_t output = problem.out.offset(batch, row, head);
    load_row(problem.out.data, problem.out.dtype, output, count, values);
    load_row(norm.gate.data, norm.gate.dtype, norm.gate.offset(batch, row, head), count, gates);
    const float factor = inverse_rms(values, count, norm.epsilon);
    for (int at = 0; at < count; at += kLanes) {
      const Floats value = load(values + at);
      const Floats raw = load(gates + at);
      const Floats gate =
          norm.activation == DELTARULE_NORM_SILU ? raw * sigmoid(raw) : sigmoid(raw);
      const Floats weight = norm.weight.present() ? load(weights + at) : broadcast(1.0F);
      // The zeros of a skipped row stay zeros, whatever its gates hold.
      store(values + at, value == 0.0F ? Floats{} : value * factor * weight * gate);
    }
    store_row(problem.out.data, problem.out.dtype, output, count, values);
  }
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
