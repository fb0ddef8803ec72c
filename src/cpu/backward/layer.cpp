// The layer's backward in stages. Whatever passes between them is computed again, in fp32.
#include "cpu/backward/layer.hpp"

#include <atomic>
#include <memory>
#include <vector>

#include "core/elements.hpp"
#include "core/stages.hpp"
#include "cpu/backward.hpp"
#include "cpu/serving/backend.hpp"
#include "cpu/threads.hpp"

namespace deltarule::detail::cpu {
namespace {

template <typename Visit>
void share_whole_heads(int32_t heads, const deltarule_context& context, const Visit& visit) {
  std::atomic<int32_t> next = 0;
  parallel(context, workers_for(heads, context), [&](int32_t /*worker*/) {
    for (int32_t head = next++; head < heads; head = next++) {
      visit(head);
    }
  });
}

std::unique_ptr<float[]> allocate_rows(const Problem& problem, int64_t channels) {
  return std::make_unique_for_overwrite<float[]>(problem.batch * problem.tokens * channels);
}

TokenView dense_values(const Problem& problem, float* data) {
  const int64_t row = int64_t{problem.value_heads} * problem.value_dim;
  return {.data = data,
          .batch_stride = problem.tokens * row,
          .token_stride = row,
          .head_stride = problem.value_dim,
          .heads = problem.value_heads,
          .dtype = DELTARULE_F32,
          .per_channel = true};
}

// Replaces the recurrence's output, in `problem.out`, with its gradient.
void run_norm_backward(const Problem& problem, const TokenView& d_out, const LayerGradients& layer,
                       deltarule_isa isa, const deltarule_context& context) {
  const int64_t count = problem.value_dim;
  std::vector<double> terms(problem.value_heads * count);
  const auto run = DELTARULE_CPU_SELECT(isa, gated_norm_backward);
  share_whole_heads(problem.value_heads, context, [&](int32_t head) {
    run(problem, d_out, layer.norm_gate, head, &terms[head * count]);
  });
  const ChannelView& d_weight = layer.norm_weight;
  for (int64_t channel = 0; d_weight.present() && channel < count; ++channel) {
    double total = 0;
    for (int32_t head = 0; head < problem.value_heads; ++head) {
      total += terms[head * count + channel];
    }
    store_double(d_weight.data, d_weight.dtype, channel * d_weight.channel_stride, total);
  }
}

bool reaches_convolution(const Gradients& gradients, const LayerGradients& layer) {
  return gradients.q.present() || gradients.k.present() || gradients.v.present() ||
         layer.conv_weight.present() || layer.conv_bias.present() || layer.history.present();
}

}  // namespace

Status layer_backward(const Problem& problem, const Gradients& gradients,
                      const LayerGradients& layer, const Choice& choice,
                      const deltarule_context& context) {
  const Convolution& convolution = problem.serving.convolution;
  if (problem.value_heads == 0) {  // only the norm's weight has any elements
    run_norm_backward(problem, gradients.out, layer, choice.isa, context);
    return {};
  }
  const auto convolved = allocate_rows(problem, convolution.channels);
  Problem recurrence = without_layer(problem, {convolved.get(), DELTARULE_F32});
  if (convolution.present()) {
    run_convolution(problem, recurrence, choice.isa, context);
  }
  Gradients inner = gradients;

  std::unique_ptr<float[]> outputs;
  if (problem.serving.norm.present()) {
    outputs = allocate_rows(problem, int64_t{problem.value_heads} * problem.value_dim);
    Problem normed = problem;
    normed.out = recurrence.out = inner.out = dense_values(problem, outputs.get());
    DELTARULE_TRY(forward(recurrence, choice, context));
    run_norm_backward(normed, gradients.out, layer, choice.isa, context);
  }
  if (!convolution.present() || !reaches_convolution(gradients, layer)) {
    return backward(recurrence, inner, choice, context);
  }

  const auto d_convolved = allocate_rows(problem, convolution.channels);
  const Problem places = with_convolved_inputs(problem, {d_convolved.get(), DELTARULE_F32});
  inner.q = places.q;
  inner.k = places.k;
  inner.v = places.v;
  DELTARULE_TRY(backward(recurrence, inner, choice, context));
  const auto run = DELTARULE_CPU_SELECT(choice.isa, convolution_backward);
  share_whole_heads(2 * problem.qk_heads + problem.value_heads, context,
                    [&](int32_t head) { run(problem, gradients, layer, head, d_convolved.get()); });
  return {};
}

}  // namespace deltarule::detail::cpu
