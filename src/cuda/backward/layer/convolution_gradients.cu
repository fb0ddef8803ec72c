// The convolution's gradients. An input's needs z's at three later tokens, so a thread goes that
// far past the end of its run. The weights' stay in its registers until then.
#include "core/skipped.hpp"
#include "cuda/backward/layer/filters.cuh"
#include "cuda/backward/layer/passes.hpp"
#include "cuda/backward/layer/row_stream.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kLag = kTaps - 1;

struct Pass {
  TokenView inputs[3], d_results[3], d_inputs[3];  // q, k and v
  ChannelView d_history, d_final_history;
  float* filter_parts;
  RowRuns runs;
  bool has_unit_keys;
};

struct FilterSums {
  Four at[kFilterSums] = {};

  __device__ __forceinline__ void add(const Window& inputs, const Four& d_sums) {
    for_quad([&](int channel) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        at[tap].at[channel] =
            fmaf(inputs.at[tap].at[channel], d_sums.at[channel], at[tap].at[channel]);
      }
      at[kTaps].at[channel] += d_sums.at[channel];
    });
  }
};

template <Access kAccess, bool kUnit>
__device__ __forceinline__ void take_run(const Problem& problem, const Pass& pass,
                                         const RunBlock& block, const InputQuad& quad,
                                         FilterSums& sums) {
  using Stream = RowStream<kAccess, 2>;
  const QuadFilter filter(problem, quad);
  for_run(problem, block, [&](const Sequence& sequence, int /*index*/, int begin, int end) {
    const int own = end - begin;
    Stream stream({{pass.inputs[quad.part], quad, sequence, begin},
                   {pass.d_results[quad.part], quad, sequence, begin}},
                  own + min(kLag, static_cast<int>(sequence.length) - end));
    Window inputs = window_before<kAccess>(problem, pass.inputs[quad.part], quad, sequence, begin);
    Window d_sums;
    QuadCursor<kAccess> d_input(pass.d_inputs[quad.part], quad, sequence, begin - kLag);
#pragma unroll 1
    for (int done = 0; done < own + kLag; done += Stream::kRows) {
      stream.next_batch();
#pragma unroll
      for (int row = 0; row < Stream::kRows; ++row, d_input.advance()) {
        inputs.push(stream.values(0, row));
        d_sums.push(filter.d_sums<kUnit>(inputs, stream.values(1, row)));
        if (done + row < own) {
          sums.add(inputs, d_sums.at[kLag]);
        }
        d_input.store(done + row >= kLag && done + row < own + kLag, filter.d_inputs(d_sums));
      }
    }
  });
}

template <Access kAccess>
__global__ void __launch_bounds__(kLayerThreads, kConvolutionGradientBlocks)
    convolution_gradients(const __grid_constant__ Problem problem,
                          const __grid_constant__ Pass pass) {
  const RunBlock block(pass.runs);
  const InputQuad quad(problem, block.thread);
  FilterSums sums;
  ptx::wait_for_prior_grid();
  if (uniform(pass.has_unit_keys && quad.part != InputChannel::kValue)) {
    take_run<kAccess, true>(problem, pass, block, quad, sums);
  } else if (quad.count > 0) {
    take_run<kAccess, false>(problem, pass, block, quad, sums);
  }
  const int64_t channels = problem.serving.convolution.channels;
  float* parts = pass.filter_parts + block.run * channels * kFilterSums + quad.channel;
#pragma unroll
  for (int row = 0; row < kFilterSums; ++row) {
    store_elements<kAccess != Access::kElements>(parts, DELTARULE_F32, row * channels, sums.at[row],
                                                 quad.count);
  }
}

// The starting history's gradient, and what the final history's adds to that of the last inputs.
__global__ void __launch_bounds__(kLayerThreads)
    history_gradients(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  using Cursor = QuadCursor<Access::kElements>;
  const RunBlock block(pass.runs);
  const InputQuad quad(problem, block.thread);
  const int index = block.run;
  const Sequence sequence = resolve_sequence(problem, index);
  const auto length = static_cast<int>(sequence.length);
  const auto with_final = [&](const Four& gradient, int token) {
    const Four carried = quad.load(pass.d_final_history, index, token - length);
    return four_of([&](int channel) { return gradient.at[channel] + carried.at[channel]; });
  };
#pragma unroll 1
  for (int token = max(length - pass.d_final_history.columns, 0); token < length; ++token) {
    const Cursor d_input(pass.d_inputs[quad.part], quad, sequence, token);
    d_input.store(true, with_final(d_input.load(true).values(), token));
  }
  if (!pass.d_history.present()) {
    return;
  }
  const bool is_unit = pass.has_unit_keys && quad.part != InputChannel::kValue;
  const float unused = filler(problem, sequence.skipped);
  const QuadFilter filter(problem, quad);
  Window inputs =
      window_before<Access::kElements>(problem, pass.inputs[quad.part], quad, sequence, 0);
  Window d_sums;
#pragma unroll 1
  for (int token = 0; token < kTaps; ++token) {
    const int column = token - kTaps;  // no tap reaches the first
    const Four gradient = with_final(filter.d_inputs(d_sums), column);
    quad.store(pass.d_history, index, column,
               sequence.read_slot >= 0 ? gradient : Four{{unused, unused, unused, unused}});
    inputs.push(
        Cursor(pass.inputs[quad.part], quad, sequence, token).load(token < length).values());
    const Four d_results =
        Cursor(pass.d_results[quad.part], quad, sequence, token).load(token < length).values();
    d_sums.push(is_unit ? filter.d_sums<true>(inputs, d_results)
                        : filter.d_sums<false>(inputs, d_results));
  }
}

}  // namespace

Status launch_convolution_gradients(const Problem& problem, const Gradients& gradients,
                                    const LayerGradients& layer, const LayerPlan& plan,
                                    const Queue& queue) {
  const Gradients& after = plan.recurrence_gradients;
  Pass pass{.inputs = {problem.q, problem.k, problem.v},
            .d_results = {after.q, after.k, after.v},
            .d_inputs = {gradients.q, gradients.k, gradients.v},
            .d_history = layer.history,
            .d_final_history = layer.final_history,
            .filter_parts = plan.filter_parts,
            .runs = plan.gradient_runs,
            .has_unit_keys = plan.stages.has_unit_keys};
  const Access access =
      access_of({problem.q, problem.k, problem.v, after.q, gradients.q, gradients.k, gradients.v},
                problem.key_dim | problem.value_dim);
  const auto kernel =
      with_access(access, [&]<Access kAccess>() { return &convolution_gradients<kAccess>; });
  DELTARULE_TRY(launch_on_runs(kernel, problem, pass, queue, {.overlaps_prior = true}));
  if (!layer.history.present() && !layer.final_history.present()) {
    return {};
  }
  pass.runs = by_sequence(problem, pass.runs);
  return launch_on_runs(history_gradients, problem, pass, queue);
}

}  // namespace deltarule::detail::gpu::backward
