// Finds how many of a segment's last chunks its summary needs, by summing the gates backwards until
// every channel has forgotten. That is only a guess, which state/window.cuh checks.
#include "core/sequence.hpp"
#include "cuda/ops/gates.cuh"
#include "cuda/prefill/fused_sm90/arguments.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/reduce.cuh"
#include "cuda/tile/row.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {
namespace {

constexpr int kRoundChunks = 8;
constexpr int kChannelWarpTokens = 16;
// The check then passes unless the state shrinks about a hundredfold within the window.
constexpr float kForgotten = -20 / kLog2E;

__device__ __forceinline__ float sum_scalar_gates(const Problem& problem, int64_t first, int head) {
  const TokenView& g = problem.g;
  float sum = 0;
#pragma unroll
  for (int token = lane_index(); token < kChunk; token += 32) {
    const float raw = load_element(g.data, g.dtype, first + token * g.token_stride);
    sum += channel_log_decay(problem, raw, head, 0);
  }
  return warp_sum(sum);
}

// A lane takes four channels.
template <int kDtype>
__device__ __forceinline__ Four sum_channel_gates(const Problem& problem, int64_t first, int head) {
  const FoldedGate gate = FoldedGate::of_head(problem, head);
  const int channel = 4 * lane_index();
  const Four bias = four_of([&](int e) { return gate.folded_bias(problem, head, channel + e); });
  Four sums = {};
  const auto add = [&](const auto& activation) {
#pragma unroll 8
    for (int token = 0; token < kChannelWarpTokens; ++token) {
      const Row row =
          row_at(problem.g.data, kDtype, first + token * problem.g.token_stride + channel);
      const Four raw = RawFour<true>(row, 4).values();
      sums = four_of([&](int e) { return sums.at[e] + activation(raw.at[e], bias.at[e]); });
    }
  };
  if (problem.gate_activation == DELTARULE_GATE_LOG_DECAY) {
    add([](float raw, float /*bias*/) { return raw; });
  } else {
    gate.with_activation(problem, add);
  }
  return sums;
}

// A block takes one head of one segment. Each of its warps sums a part of a chunk.
template <int kParts>
__global__ void __launch_bounds__(32 * kRoundChunks * kParts)
    find_windows(const __grid_constant__ Problem problem, const Schedule schedule) {
  __shared__ __align__(16) float sums[kRoundChunks * kParts][kHeadDim];
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (static_cast<int>(blockIdx.x) >= schedule.counts->summaries) {
    return;
  }
  const Segment segment = schedule.summaries[blockIdx.x];
  const auto head = static_cast<int>(blockIdx.y);
  const Sequence sequence = resolve_sequence(problem, segment.sequence);
  int start = sequence.skipped ? segment.begin : segment.end;
  float decay = 0;
  for (bool hopeful = !sequence.skipped; hopeful;) {
    if (const int token = start - (warp_index() + 1) * (kChunk / kParts); token >= segment.begin) {
      const int64_t first = problem.g.offset(sequence.batch, sequence.first_row + token, head);
      const int gate_head = problem.g.head_of(head);
      Four own;
      if constexpr (kParts == 1) {
        const float sum = sum_scalar_gates(problem, first, gate_head);
        own = {{sum, sum, sum, sum}};
      } else if (problem.g.dtype == DELTARULE_F32) {
        own = sum_channel_gates<DELTARULE_F32>(problem, first, gate_head);
      } else {
        own = sum_channel_gates<DELTARULE_BF16>(problem, first, gate_head);
      }
      store_four(sums[warp_index()] + 4 * lane_index(), own);
    }
    __syncthreads();
    bool forgotten = false;
#pragma unroll 1
    for (int chunk = 0; chunk < kRoundChunks && start > segment.begin && !forgotten; ++chunk) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        decay += sums[chunk * kParts + part][thread_index() % kHeadDim];
      }
      start -= kChunk;
      forgotten = __syncthreads_and(static_cast<int>(decay < kForgotten)) != 0;
    }
    if (forgotten) {
      break;
    }
    // Whether the whole segment would forget, at the rate so far.
    const bool in_time = decay * static_cast<float>(segment.end - segment.begin) <
                         kForgotten * static_cast<float>(segment.end - start);
    hopeful = __syncthreads_and(static_cast<int>(in_time)) != 0;
    start = hopeful ? start : segment.begin;
  }
  if (threadIdx.x == 0) {
    schedule.windows[segment.boundary * problem.value_heads + head].start =
        start > segment.begin ? start : 0;
  }
}

}  // namespace

Status launch_find_windows(const Arguments& arguments, const CostModel& model, const Queue& queue) {
  constexpr int kChannelParts = kChunk / kChannelWarpTokens;
  const Problem& problem = arguments.problem;
  const bool scalar = problem.variant == Variant::kScalar;
  return gpu::launch(scalar ? find_windows<1> : find_windows<kChannelParts>,
                     {.blocks = dim3(model.boundary_capacity, problem.value_heads),
                      .threads = 32U * kRoundChunks * (scalar ? 1 : kChannelParts),
                      .overlaps_prior = true},
                     queue, problem, arguments.schedule);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
