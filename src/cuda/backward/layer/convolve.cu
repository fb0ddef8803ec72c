// The convolution of a trained layer, in the arithmetic that its gradients repeat.
#include "cuda/backward/layer/filters.cuh"
#include "cuda/backward/layer/passes.hpp"
#include "cuda/backward/layer/row_stream.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

struct Pass {
  TokenView inputs[3], results[3];  // q, k and v
  RowRuns runs;
  bool has_unit_keys;
};

template <Access kAccess, bool kUnit>
__device__ __forceinline__ void convolve_run(const Problem& problem, const Pass& pass,
                                             const RunBlock& block, const InputQuad& quad) {
  using Stream = RowStream<kAccess, 1>;
  const QuadFilter filter(problem, quad);
  for_run(problem, block, [&](const Sequence& sequence, int /*index*/, int begin, int end) {
    Stream inputs({{pass.inputs[quad.part], quad, sequence, begin}}, end - begin);
    Window window = window_before<kAccess>(problem, pass.inputs[quad.part], quad, sequence, begin);
    QuadCursor<kAccess> result(pass.results[quad.part], quad, sequence, begin);
#pragma unroll 1
    for (int left = end - begin; left > 0; left -= Stream::kRows) {
      inputs.next_batch();
#pragma unroll
      for (int row = 0; row < Stream::kRows; ++row, result.advance()) {
        window.push(inputs.values(0, row));
        result.store(row < left, filter.apply<kUnit>(window));
      }
    }
  });
}

template <Access kAccess>
__global__ void __launch_bounds__(kLayerThreads, kConvolutionBlocks)
    convolve_rows(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  const RunBlock block(pass.runs);
  const InputQuad quad(problem, block.thread);
  ptx::wait_for_prior_grid();
  if (uniform(pass.has_unit_keys && quad.part != InputChannel::kValue)) {
    convolve_run<kAccess, true>(problem, pass, block, quad);
  } else if (quad.count > 0) {
    convolve_run<kAccess, false>(problem, pass, block, quad);
  }
}

// A kernel of its own, since these replace the histories that the convolution reads.
__global__ void __launch_bounds__(kLayerThreads)
    store_histories(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  const RunBlock block(pass.runs);
  const InputQuad quad(problem, block.thread);
  const Sequence sequence = resolve_sequence(problem, block.run);
  if (sequence.skipped) {
    return;
  }
  Four last[kTaps];
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    last[tap] = input_at<Access::kElements>(problem, pass.inputs[quad.part], quad, sequence,
                                            static_cast<int>(sequence.length) - kTaps + tap);
  }
#pragma unroll
  for (int tap = 0; tap < kTaps; ++tap) {
    quad.store(problem.serving.convolution.state, sequence.write_slot, tap - kTaps, last[tap]);
  }
}

}  // namespace

Status launch_convolve(const Problem& problem, const LayerStages& stages, const Queue& queue) {
  const Problem& after = stages.recurrence;
  Pass pass{.inputs = {problem.q, problem.k, problem.v},
            .results = {after.q, after.k, after.v},
            .runs = stages.convolution_runs,
            .has_unit_keys = stages.has_unit_keys};
  const Access access = access_of({problem.q, problem.k, problem.v, after.q, after.k, after.v},
                                  problem.key_dim | problem.value_dim);
  const auto kernel =
      with_access(access, [&]<Access kAccess>() { return &convolve_rows<kAccess>; });
  DELTARULE_TRY(launch_on_runs(kernel, problem, pass, queue, {.overlaps_prior = true}));
  if (!problem.serving.convolution.state.present() || !problem.final_state.present()) {
    return {};
  }
  pass.runs = by_sequence(problem, pass.runs);
  return launch_on_runs(store_histories, problem, pass, queue);
}

}  // namespace deltarule::detail::gpu::backward
