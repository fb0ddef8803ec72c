// Zeroes the gradients in the rows of a packed batch that no sound sequence covers.
#include "cuda/backward/common/work.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kThreads = 256;

__device__ void clear_rows(const TokenView& view, int channels, int64_t begin, int64_t end) {
  const int width = view.per_channel ? channels : 1;
  for (int64_t row = begin + blockIdx.x; view.present() && row < end; row += gridDim.x) {
    for (int64_t index = thread_index(); index < int64_t{view.heads} * width; index += kThreads) {
      store_element(view.data, view.dtype,
                    row * view.token_stride + index / width * view.head_stride + index % width,
                    0.0F);
    }
  }
}

// Clears what lies before the first sequence, after the last, and between two faulty bounds.
__global__ void clear_uncovered(const __grid_constant__ Work work) {
  const Problem& problem = work.problem;
  const auto clear = [&](int64_t begin, int64_t end) {
    work.gradients.for_token_gradients(problem, [&](const TokenView& view, int channels) {
      clear_rows(view, channels, begin, end);
    });
  };
  bool faulty = false;
  for (int64_t index = thread_index(); index < problem.sequences; index += kThreads) {
    faulty = faulty || resolve_sequence(problem, index).skipped;
  }
  if (__syncthreads_or(faulty ? 1 : 0) != 0 || problem.sequences == 0) {
    for_rows_between_sequences(problem, clear);
  } else {
    clear(0, covered_rows(problem).begin);
    clear(covered_rows(problem).end, problem.tokens);
  }
}

}  // namespace

Status launch_clear_uncovered(const Work& work, const Queue& queue) {
  const Grid grid{.blocks = dim3(queue.chip.multiprocessors), .threads = kThreads};
  return gpu::launch(clear_uncovered, grid, queue, work);
}

}  // namespace deltarule::detail::gpu::backward
