// The gated norm's gradients. A warp takes one head down a run of rows.
//
//     out = n * weight * activation(gate), where n = x / sqrt(mean(x * x) + epsilon)
#include "cuda/backward/layer/passes.hpp"
#include "cuda/backward/layer/row_stream.cuh"
#include "cuda/ops/gated_norm.cuh"
#include "cuda/tile/reduce.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kMostSpans = DELTARULE_MAX_HEAD_DIM / kWarpChannels;

struct Pass {
  TokenView x, d_out, d_x, d_gate;
  float* weight_parts;
  RowRuns runs;
};

enum Stream : uint8_t { kX, kGate, kDOut };

// A lane's channels of a head: a quad in each span of kWarpChannels.
template <int kSpans>
struct HeadLane {
  using Values = Four[kSpans];

  const Problem& problem;
  Values weights;

  __device__ __forceinline__ explicit HeadLane(const Problem& given) : problem(given) {
    const ChannelView& view = problem.serving.norm.weight;
    const Quad own = quad(0);
    const Row row = row_at(view.data, view.dtype, own.first);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const int shift = span * kWarpChannels;
      weights[span] = view.present() ? RawFour<false>(row.from(shift), own.count - shift).values()
                                     : Four{{1, 1, 1, 1}};
    }
  }

  // Its count runs on to the head's end.
  [[nodiscard]] __device__ __forceinline__ Quad quad(int thread) const {
    return {uniform(thread / 32), kQuad * lane_index(), problem.value_dim - kQuad * lane_index()};
  }

  // Calls body(span) for those that the head has.
  template <typename Body>
  __device__ __forceinline__ void for_spans(const Body& body) const {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      if (span == 0 || span * kWarpChannels < problem.value_dim) {
        body(span);
      }
    }
  }

  // Fills `normed` with n, and returns n / x.
  template <typename Rows>
  __device__ __forceinline__ float normalise(const Rows& rows, int row, Values& normed) const {
    float squares = 0;
    for_spans([&](int span) {
      squares = add_squares(squares, normed[span] = rows.values(kX, row, span));
    });
    const float factor = inverse_rms(problem, warp_sum(squares));
    for_spans([&](int span) { for_quad([&](int at) { normed[span].at[at] *= factor; }); });
    return factor;
  }
};

// One channel: adds to the weight's gradient, and turns d_out into n's and the gate into its own.
__device__ __forceinline__ void through_gate(bool is_silu, float normed, float weight, float& d_out,
                                             float& gate, float& d_weight) {
  const float opening = sigmoid(gate);
  const float activation = is_silu ? gate * opening : opening;
  const float slope = fmaf(activation, 1.0F - opening, is_silu ? opening : 0.0F);
  d_weight = fmaf(d_out * activation, normed, d_weight);
  gate = d_out * weight * normed * slope;
  d_out = d_out * weight * activation;
}

template <Access kAccess, int kSpans>
__device__ __forceinline__ void take_run(const Problem& problem, const Pass& pass,
                                         const RunBlock& block, const HeadLane<kSpans>& own,
                                         const Quad& quad, Four (&d_weights)[kSpans]) {
  using Rows = RowStream<kAccess, 3, kSpans>;
  const GatedNorm& norm = problem.serving.norm;
  const float per_channel = 1.0F / static_cast<float>(problem.value_dim);
  for_run(problem, block, [&](const Sequence& sequence, int /*index*/, int begin, int end) {
    const auto cursor = [&](const TokenView& view) {
      return QuadCursor<kAccess>(view, quad, sequence, begin);
    };
    Rows rows({cursor(pass.x), cursor(norm.gate), cursor(pass.d_out)}, end - begin);
    auto d_x = cursor(pass.d_x);
    auto d_gate = cursor(pass.d_gate);
#pragma unroll 1
    for (int left = end - begin; left > 0; left -= Rows::kRows) {
      rows.next_batch();
      // The whole batch before any store, so that the rows' sums over the warp overlap.
      Four gates[Rows::kRows][kSpans], results[Rows::kRows][kSpans];
#pragma unroll
      for (int row = 0; row < Rows::kRows; ++row) {
        Four normed[kSpans];
        const float factor = own.normalise(rows, row, normed);
        float along = 0;  // d_n . n
        own.for_spans([&](int span) {
          gates[row][span] = rows.values(kGate, row, span);
          Four& d_normed = results[row][span] = rows.values(kDOut, row, span);
          for_quad([&](int at) {
            through_gate(norm.activation == DELTARULE_NORM_SILU, normed[span].at[at],
                         own.weights[span].at[at], d_normed.at[at], gates[row][span].at[at],
                         d_weights[span].at[at]);
            along = fmaf(d_normed.at[at], normed[span].at[at], along);
          });
        });
        const float mean = warp_sum(along) * per_channel;
        own.for_spans([&](int span) {
          for_quad([&](int at) {
            float& result = results[row][span].at[at];
            result = fmaf(-mean, normed[span].at[at], result) * factor;
          });
        });
      }
#pragma unroll
      for (int row = 0; row < Rows::kRows; ++row, d_x.advance(), d_gate.advance()) {
        own.for_spans([&](int span) {
          d_gate.store(row < left, gates[row][span], span * kWarpChannels);
          d_x.store(row < left, results[row][span], span * kWarpChannels);
        });
      }
    }
  });
}

template <Access kAccess, int kSpans>
__global__ void __launch_bounds__(kLayerThreads, kSpans == 1 ? kNormBlocks : 1)
    norm_gradients(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  constexpr int kWarps = kLayerThreads / 32;
  __shared__ Four parts[kWarps][kSpans][32];
  ptx::allow_next_grid();
  const HeadLane<kSpans> own(problem);
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < pass.runs.blocks(); index += gridDim.x) {
    const RunBlock block(pass.runs, index);
    Four d_weights[kSpans] = {};
    if (const Quad quad = own.quad(block.thread); quad.head < problem.value_heads) {
      take_run<kAccess>(problem, pass, block, own, quad, d_weights);
    }
    __syncthreads();  // the last run's parts are read
    own.for_spans([&](int span) { parts[warp_index()][span][lane_index()] = d_weights[span]; });
    __syncthreads();  // and this one's are stored
    for (int channel = thread_index(); channel < problem.value_dim; channel += kLayerThreads) {
      float sum = 0;
#pragma unroll
      for (const auto& part : parts) {
        sum += part[channel / kWarpChannels][channel / kQuad % 32].at[channel % kQuad];
      }
      pass.weight_parts[int64_t{index} * problem.value_dim + channel] = sum;
    }
  }
}

}  // namespace

Status launch_norm_gradients(const Problem& problem, const Gradients& gradients,
                             const LayerGradients& layer, const LayerPlan& plan, bool shares_chip,
                             const Queue& queue) {
  const Pass pass{.x = plan.stages.recurrence.out,
                  .d_out = gradients.out,
                  .d_x = plan.recurrence_gradients.out,
                  .d_gate = layer.norm_gate,
                  .weight_parts = plan.norm_parts,
                  .runs = plan.stages.norm_runs};
  const Access access = access_of(
      {pass.x, problem.serving.norm.gate, pass.d_out, pass.d_x, pass.d_gate}, problem.value_dim);
  const bool has_one_span = problem.value_dim <= kWarpChannels;
  const auto kernel = with_access(access, [&]<Access kAccess>() {
    return has_one_span ? &norm_gradients<kAccess, 1> : &norm_gradients<kAccess, kMostSpans>;
  });
  RunOptions options;
  if (shares_chip && has_one_span && access == Access::kPieces) {
    options.most_blocks = plan.sharing_norm_blocks;
  }
  return launch_on_runs(kernel, problem, pass, queue, options);
}

}  // namespace deltarule::detail::gpu::backward
