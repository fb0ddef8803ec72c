// Copies the inputs that are not aligned rows of bf16 into the workspace, as planes of bf16.
#include "cuda/backward/common/moves.cuh"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int kThreads = 256;

template <int kPlanes>
__global__ void copy_rows(const __grid_constant__ Work work, const TokenView view, const Rows rows,
                          int channels) {
  const ChunkHead place(work, view.heads);
  const TokenWindow source(view, place.chunk, sibling_head(view, place.head, 0), channels);
  const auto copy = RowWindow<kPlanes>::of(rows, place.chunk, place.head);
  const int pieces = rows.columns / kPiece;
  for (int index = thread_index(); index < place.chunk.rows * pieces; index += kThreads) {
    const int column = index % pieces * kPiece;
    copy.store_piece(index / pieces, column, source.load_piece(index / pieces, column));
  }
}

}  // namespace

Status launch_copy_inputs(const Work& work, const Queue& queue) {
  const auto copy = [&](const TokenView& view, const Rows& rows, int channels) {
    return rows.is_copy
               ? gpu::launch(
                     with_planes(work.plan, [&]<int kPlanes>() { return &copy_rows<kPlanes>; }),
                     chunk_grid(work, view.heads, kThreads), queue, work, view, rows, channels)
               : Status{};
  };
  const Problem& problem = work.problem;
  DELTARULE_TRY(copy(problem.q, work.plan.query, problem.key_dim));
  DELTARULE_TRY(copy(problem.k, work.plan.key, problem.key_dim));
  DELTARULE_TRY(copy(problem.v, work.plan.value, problem.value_dim));
  return copy(work.gradients.out, work.plan.d_out, problem.value_dim);
}

}  // namespace deltarule::detail::gpu::backward
