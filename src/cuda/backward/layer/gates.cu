// The activation of a trained layer's per-channel gate, and its gradients. The recurrence's kernels
// have few warps to hide it behind, and would evaluate it four times.
#include "cuda/backward/layer/passes.hpp"
#include "cuda/backward/layer/row_stream.cuh"
#include "cuda/ops/gate_gradients.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

struct Pass {
  TokenView log_decays, d_raw;  // for the gradients, the first is that of the log decays
  GateParts parts;
  RowRuns runs;
};

// Threads take the quads of one head after another.
struct GateQuad : Quad {
  DecayGate gates[kQuad];

  __device__ __forceinline__ GateQuad(const Problem& problem, int thread) : Quad{} {
    const int quads = ceil_div(problem.key_dim, kQuad);
    head = thread / quads;
    first = thread % quads * kQuad;
    count = head < problem.g.heads ? min(kQuad, problem.key_dim - first) : 0;
    for_quad([&](int channel) {
      if (channel < count) {
        gates[channel] = {problem, sibling_head(problem.g, head, 0), first + channel};
      }
    });
  }
};

template <Access kAccess>
__global__ void __launch_bounds__(kLayerThreads, kGateBlocks)
    activate_gates(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  using Stream = RowStream<kAccess, 1>;
  const RunBlock block(pass.runs);
  ptx::wait_for_prior_grid();
  const GateQuad quad(problem, block.thread);
  for_run(problem, block, [&](const Sequence& sequence, int /*index*/, int begin, int end) {
    Stream raw({{problem.g, quad, sequence, begin}}, end - begin);
    QuadCursor<kAccess> result(pass.log_decays, quad, sequence, begin);
    with_quick_activation(problem, [&](const auto& activation) {
#pragma unroll 1
      for (int left = end - begin; left > 0; left -= Stream::kRows) {
        raw.next_batch();
#pragma unroll
        for (int row = 0; row < Stream::kRows; ++row, result.advance()) {
          const Four gates = raw.values(0, row);
          result.store(row < left, four_of([&](int channel) {
                         return activation(quad.gates[channel], gates.at[channel]).log_decay;
                       }));
        }
      }
    });
  });
}

// The log decays' gradient may lie where the raw gate's goes.
template <Access kAccess>
__global__ void __launch_bounds__(kLayerThreads, kGateBlocks)
    gate_gradients(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  using Stream = RowStream<kAccess, 2>;
  const RunBlock block(pass.runs);
  ptx::wait_for_prior_grid();
  const GateQuad quad(problem, block.thread);
  Four d_biases{};
  Four d_rates{};
  for_run(problem, block, [&](const Sequence& sequence, int /*index*/, int begin, int end) {
    Stream stream({{problem.g, quad, sequence, begin}, {pass.log_decays, quad, sequence, begin}},
                  end - begin);
    QuadCursor<kAccess> d_raw(pass.d_raw, quad, sequence, begin);
    with_quick_activation(problem, [&](const auto& activation) {
#pragma unroll 1
      for (int left = end - begin; left > 0; left -= Stream::kRows) {
        stream.next_batch();
#pragma unroll
        for (int row = 0; row < Stream::kRows; ++row, d_raw.advance()) {
          const Four gates = stream.values(0, row);
          Four d = stream.values(1, row);
          for_quad([&](int at) {
            const DecayGate::Slopes slopes = activation(quad.gates[at], gates.at[at]).slopes;
            d_rates.at[at] = fmaf(d.at[at], slopes.by_a_log, d_rates.at[at]);
            d_biases.at[at] += d.at[at] = __fmul_rn(d.at[at], slopes.by_gate);
          });
          d_raw.store(row < left, d);
        }
      }
    });
  });
  if (quad.count > 0) {
    const auto total = [](const Four& sums) {
      return sums.at[0] + sums.at[1] + sums.at[2] + sums.at[3];
    };
    const int64_t heads = problem.g.heads;
    const int64_t term = int64_t{block.run} * ceil_div(problem.key_dim, kQuad) + quad.first / kQuad;
    pass.parts.rates[term * heads + quad.head] = total(d_rates);
    if (problem.dt_bias.channel_stride == 0) {
      pass.parts.biases[term * heads + quad.head] = total(d_biases);
    } else {
      store_elements<false>(pass.parts.biases, DELTARULE_F32,
                            (block.run * heads + quad.head) * problem.key_dim + quad.first,
                            d_biases, quad.count);
    }
  }
}

}  // namespace

Status launch_activate_gates(const Problem& problem, const LayerStages& stages,
                             const Queue& queue) {
  const Pass pass{
      .log_decays = stages.recurrence.g, .d_raw = {}, .parts = {}, .runs = stages.gate_runs};
  const Access access = access_of({problem.g, pass.log_decays}, problem.key_dim);
  const auto kernel =
      with_access(access, [&]<Access kAccess>() { return &activate_gates<kAccess>; });
  return launch_on_runs(kernel, problem, pass, queue, {.overlaps_prior = true});
}

Status launch_gate_gradients(const Problem& problem, const Gradients& gradients,
                             const LayerPlan& plan, const Queue& queue) {
  const Pass pass{.log_decays = plan.recurrence_gradients.g,
                  .d_raw = gradients.g,
                  .parts = plan.gate_parts,
                  .runs = plan.stages.gate_runs};
  const Access access = access_of({problem.g, pass.log_decays, pass.d_raw}, problem.key_dim);
  const auto kernel =
      with_access(access, [&]<Access kAccess>() { return &gate_gradients<kAccess>; });
  return launch_on_runs(kernel, problem, pass, queue, {.overlaps_prior = true});
}

}  // namespace deltarule::detail::gpu::backward
