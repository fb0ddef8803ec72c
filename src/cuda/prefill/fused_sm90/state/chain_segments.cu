// Chains a split sequence's summaries, S <- M S + N, and leaves each segment's starting state in
// place of its N. A block takes 16 value columns of one head; a warp takes 16 keys of the result.
#include <algorithm>

#include "core/sequence.hpp"
#include "cuda/prefill/fused_sm90/arguments.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/tf32.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {
namespace {

constexpr int kColumns = 16;
constexpr int kThreads = 256;
constexpr int kSteps = kHeadDim / 16;
constexpr int kPitch = kHeadDim + 16;  // keeps 16-byte loads of two columns in different banks

// A thread's share of the state: entry e has key `key(e)` and value column `column(e)`.
struct Share {
  int quad = static_cast<int>(threadIdx.x % 32 / 4);
  int member = static_cast<int>(threadIdx.x % 4);
  int first_key = static_cast<int>(threadIdx.x / 32 * 16);

  [[nodiscard]] __device__ int key(int e) const {
    return first_key + e / 4 * 8 + 2 * member + e % 2;
  }
  [[nodiscard]] __device__ int column(int e) const { return quad + e / 2 % 2 * 8; }
};

struct Summary {
  float4 transition[2][kSteps];  // M
  float added[8];                // N
};

__device__ __forceinline__ Summary load_summary(const float* added, const float* transition,
                                                const Share& share) {
  Summary summary;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto* row = reinterpret_cast<const float4*>(
        transition + (share.first_key + 8 * half + share.quad) * kHeadDim);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      summary.transition[half][step] = row[4 * step + share.member];
    }
  }
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    summary.added[e] = added[share.key(e) * kHeadDim + share.column(e)];
  }
  return summary;
}

// M is near the identity when little is written, so it needs fp32's accuracy.
__device__ __forceinline__ void multiply_split(float (&sums)[3][4], const float (&a)[4], float b0,
                                               float b1) {
  multiply_add_finely(
      sums[0], sums[1], sums[2],
      {__float_as_uint(a[0]), __float_as_uint(a[1]), __float_as_uint(a[2]), __float_as_uint(a[3])},
      __float_as_uint(b0), __float_as_uint(b1));
}

__device__ __forceinline__ void apply(float (&state)[8], const Summary& summary,
                                      const float (&earlier)[kColumns][kPitch],
                                      const Share& share) {
  float sums[2][3][4] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int key = 16 * step + 4 * share.member;
    const float4 upper = *reinterpret_cast<const float4*>(&earlier[share.quad][key]);
    const float4 lower = *reinterpret_cast<const float4*>(&earlier[share.quad + 8][key]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 m = summary.transition[half][step];
      multiply_split(sums[half], {upper.x, lower.x, upper.y, lower.y}, m.x, m.y);
      multiply_split(sums[half], {upper.z, lower.z, upper.w, lower.w}, m.z, m.w);
    }
  }
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const auto& parts = sums[e / 4];
    state[e] = summary.added[e] + (parts[0][e % 4] + (parts[1][e % 4] + parts[2][e % 4]));
  }
}

// The chain is serial, so it must not wait for DRAM at each step. Each block of a head fetches its
// part of the rows.
__device__ __forceinline__ void prefetch_summaries(const StateView& boundaries, const Split& split,
                                                   int head) {
  constexpr int kLine = 32;  // floats
  constexpr int kLines = kColumns * kHeadDim / kLine;
  const auto thread = static_cast<int>(threadIdx.x);
  const float* own =
      static_cast<const float*>(boundaries.data) + (blockIdx.x * kLines + thread % kLines) * kLine;
#pragma unroll 1
  for (int slot = thread / kLines; slot < 2 * (split.pieces - 1); slot += kThreads / kLines) {
    ptx::prefetch_l2(own + boundaries.offset(2 * split.first_boundary + slot, head));
  }
}

__global__ void __launch_bounds__(kThreads)
    chain_segments(const __grid_constant__ Problem problem, const Schedule schedule) {
  __shared__ __align__(16) float exchange[2][kColumns][kPitch];
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (static_cast<int>(blockIdx.z) >= schedule.counts->splits) {
    return;
  }
  const Split split = schedule.splits[blockIdx.z];
  const auto head = static_cast<int>(blockIdx.y);
  const int first_column = static_cast<int>(blockIdx.x) * kColumns;
  const StateView& boundaries = schedule.boundaries;
  float* added = static_cast<float*>(boundaries.data) +
                 boundaries.offset(2 * split.first_boundary, head) + first_column;
  const int64_t to_transition = boundaries.slot_stride - first_column;
  const Share share;
  Summary next = load_summary(added, added + to_transition, share);

  prefetch_summaries(boundaries, split, head);

  float state[8] = {};
  if (const int64_t slot = resolve_sequence(problem, split.sequence).read_slot;
      slot >= 0 && share.first_key < problem.key_dim && first_column < problem.value_dim) {
    const StateView& initial = problem.initial_state;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      state[e] = load_element(initial.data, initial.dtype,
                              initial.offset(slot, head) + share.key(e) * initial.key_stride +
                                  (first_column + share.column(e)) * initial.value_stride);
    }
  }
  for (int piece = 0;; ++piece) {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      added[share.key(e) * kHeadDim + share.column(e)] = state[e];
      exchange[piece % 2][share.column(e)][share.key(e)] = state[e];
    }
    if (piece + 1 == split.pieces) {
      return;
    }
    const Summary summary = next;
    added += 2 * boundaries.slot_stride;
    if (piece + 2 < split.pieces) {
      next = load_summary(added, added + to_transition, share);
    }
    __syncthreads();
    apply(state, summary, exchange[piece % 2], share);
  }
}

}  // namespace

Status launch_chain_segments(const Arguments& arguments, const CostModel& model,
                             const Queue& queue) {
  const Problem& problem = arguments.problem;
  const int64_t splits = std::min<int64_t>(problem.sequences, model.boundary_capacity / 2);
  return gpu::launch(chain_segments,
                     {.blocks = dim3(kHeadDim / kColumns, problem.value_heads, splits),
                      .threads = kThreads,
                      .overlaps_prior = true},
                     queue, problem, arguments.schedule);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
