// Chains a split sequence's summaries, S <- M S + N, and leaves each state in place of the N
// before it. Where a summary has a window, its N is that state already. A block takes 16 value
// columns of one head; a warp takes 16 keys of the result.
#include <algorithm>

#include "core/sequence.hpp"
#include "cuda/prefill/fused_sm90/arguments.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/element.cuh"
#include "cuda/tile/lanes.cuh"
#include "cuda/tile/tf32.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {
namespace {

constexpr int kColumns = 16;
constexpr int kThreads = 256;
constexpr int kSteps = kHeadDim / 16;
constexpr int kPitch = kHeadDim + 16;  // keeps 16-byte loads of two columns in different banks

// A thread's share of the state: entry e has key `key(e)` and value column `column(e)`.
struct Share {
  int quad = quad_index();
  int member = quad_lane();
  int first_key = warp_index() * 16;

  [[nodiscard]] __device__ int key(int e) const {
    return first_key + e / 4 * 8 + 2 * member + e % 2;
  }
  [[nodiscard]] __device__ int column(int e) const { return quad + e / 2 % 2 * 8; }
};

// Each thread copies the entries of M that it will multiply, and so waits for no other.
struct Transition {
  float4 entries[kSteps][2][kThreads];

  __device__ __forceinline__ void fetch(const float* matrix, const Share& share) {
    const float* own = matrix + (share.first_key + share.quad) * kHeadDim + 4 * share.member;
#pragma unroll 1
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::copy_async_16(ptx::shared_address(&entries[step][half][threadIdx.x]),
                           own + 8 * half * kHeadDim + 16 * step);
      }
    }
  }
};

struct Memory {
  Transition transitions[2];
  float states[2][kColumns][kPitch];
  bool has_window[kMostPieces];
};

// M is near the identity when little is written, so it needs fp32's accuracy.
__device__ __forceinline__ void multiply_split(float (&sums)[3][4], const float (&a)[4], float b0,
                                               float b1) {
  multiply_add_finely(
      sums[0], sums[1], sums[2],
      {__float_as_uint(a[0]), __float_as_uint(a[1]), __float_as_uint(a[2]), __float_as_uint(a[3])},
      __float_as_uint(b0), __float_as_uint(b1));
}

// state = M S + N, where it comes as N. The kernel runs once, from a cold instruction cache, so the
// loop stays rolled.
__device__ __forceinline__ void apply(float (&state)[8], const Transition& transition,
                                      const float (&earlier)[kColumns][kPitch],
                                      const Share& share) {
  float sums[2][3][4] = {};
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    const int key = 16 * step + 4 * share.member;
    const float4 upper = *reinterpret_cast<const float4*>(&earlier[share.quad][key]);
    const float4 lower = *reinterpret_cast<const float4*>(&earlier[share.quad + 8][key]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 m = transition.entries[step][half][threadIdx.x];
      multiply_split(sums[half], {upper.x, lower.x, upper.y, lower.y}, m.x, m.y);
      multiply_split(sums[half], {upper.z, lower.z, upper.w, lower.w}, m.z, m.w);
    }
  }
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const auto& parts = sums[e / 4];
    state[e] += parts[0][e % 4] + (parts[1][e % 4] + parts[2][e % 4]);
  }
}

__device__ __forceinline__ void load_initial(float (&state)[8], const Problem& problem,
                                             int sequence, int head, int first_column,
                                             const Share& share) {
  const int64_t slot = resolve_sequence(problem, sequence).read_slot;
  if (slot < 0 || share.first_key >= problem.key_dim || first_column >= problem.value_dim) {
    return;
  }
  const StateView& initial = problem.initial_state;
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    state[e] = load_element(initial.data, initial.dtype,
                            initial.offset(slot, head) + share.key(e) * initial.key_stride +
                                (first_column + share.column(e)) * initial.value_stride);
  }
}

__global__ void __launch_bounds__(kThreads)
    chain_segments(const __grid_constant__ Problem problem, const Schedule schedule) {
  auto& memory = *reinterpret_cast<Memory*>(ptx::dynamic_shared());
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (static_cast<int>(blockIdx.z) >= schedule.counts->splits) {
    return;
  }
  const Split split = schedule.splits[blockIdx.z];
  const auto head = static_cast<int>(blockIdx.y);
  const int first_column = static_cast<int>(blockIdx.x) * kColumns;
  const Share share;
  const int last = split.pieces - 1;
  if (const int piece = thread_index(); piece <= last) {
    memory.has_window[piece] =
        piece < last && schedule.windows != nullptr &&
        schedule.windows[(split.first_boundary + piece) * problem.value_heads + head].start > 0;
  }
  float state[8] = {};
  load_initial(state, problem, split.sequence, head, first_column, share);
  __syncthreads();

  const StateView& boundaries = schedule.boundaries;
  const auto start_of = [&](int piece) {
    return static_cast<float*>(boundaries.data) +
           boundaries.offset(2 * (split.first_boundary + piece), head);
  };
  const auto entry = [&](int piece, int e) -> float& {
    return start_of(piece)[share.key(e) * kHeadDim + first_column + share.column(e)];
  };
  // The first piece from this one on that has an M to apply.
  const auto fetch_next = [&](int piece, Transition& transition) {
    while (memory.has_window[piece]) {
      ++piece;
    }
    if (piece < last) {
      transition.fetch(start_of(piece + 1) + boundaries.slot_stride, share);
    }
    ptx::commit_copies();
    return piece;
  };
  int piece = fetch_next(0, memory.transitions[0]);
  for (int held = 0, turn = 0;; turn ^= 1) {  // the state is that at the start of piece `held`
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      entry(held, e) = state[e];
    }
    if (piece == last) {
      return;
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      memory.states[turn][share.column(e)][share.key(e)] =
          piece == held ? state[e] : entry(piece, e);
    }
    held = piece + 1;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      state[e] = entry(held, e);
    }
    piece = fetch_next(held, memory.transitions[turn ^ 1]);
    ptx::wait_copies<1>();
    __syncthreads();  // every warp's keys of S are there
    apply(state, memory.transitions[turn], memory.states[turn], share);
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
                      .shared_bytes = sizeof(Memory),
                      .overlaps_prior = true},
                     queue, problem, arguments.schedule);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
