// Copies the initial states aside. Of two blocks that share a sequence, one could otherwise
// overwrite a slot before the other has read it.
#include "core/sequence.hpp"
#include "cuda/prefill/fused_sm90/arguments.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {
namespace {

constexpr int kRows = 16;
constexpr int kThreads = 128;

// `copies` has the layout of the initial states, so a row is whichever axis is contiguous.
DELTARULE_SHARED int2 rows_and_width(const Problem& problem) {
  return problem.initial_state.value_stride == 1 ? make_int2(problem.key_dim, problem.value_dim)
                                                 : make_int2(problem.value_dim, problem.key_dim);
}

__device__ __forceinline__ void copy_rows(const Problem& problem, const StateView& copies) {
  const Sequence sequence = resolve_sequence(problem, blockIdx.z);
  if (sequence.skipped || sequence.read_slot < 0) {
    return;
  }
  const StateView& initial = problem.initial_state;
  const auto head = static_cast<int>(blockIdx.y);
  const int width = rows_and_width(problem).y;
  const int64_t row_stride = initial.value_stride == 1 ? initial.key_stride : initial.value_stride;
  const int64_t first_row = int64_t{blockIdx.x} * kRows;
  const int64_t source = initial.offset(sequence.read_slot, head) + first_row * row_stride;
  float* copy =
      static_cast<float*>(copies.data) + copies.offset(blockIdx.z, head) + first_row * width;
  for (int column = static_cast<int>(threadIdx.x); column < width; column += kThreads) {
    float values[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      values[row] = load_element(initial.data, initial.dtype, source + row * row_stride + column);
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      copy[row * width + column] = values[row];
    }
  }
}

// A layer's input pass lets this start only once all earlier work is complete.
__global__ void __launch_bounds__(kThreads)
    copy_initial_states(const __grid_constant__ Problem problem, const StateView copies) {
  if (!problem.serving.has_layer()) {
    ptx::wait_for_prior_grid();
  }
  copy_rows(problem, copies);
  if (blockIdx.x + blockIdx.y + blockIdx.z == 0) {
    ptx::wait_for_prior_grid();  // so that this kernel's end implies that one's
  }
}

}  // namespace

Status launch_copy_initial_states(const Arguments& arguments, const Queue& queue) {
  const Problem& problem = arguments.problem;
  const dim3 blocks(rows_and_width(problem).x / kRows, problem.value_heads, problem.sequences);
  return gpu::launch(copy_initial_states,
                     {.blocks = blocks, .threads = kThreads, .overlaps_prior = true}, queue,
                     problem, arguments.schedule.boundaries);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
