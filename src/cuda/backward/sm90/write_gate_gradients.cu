// dv = w dR and dw = v dR, for GDN-2's write gate. Hopper's gradient kernel leaves these out.
#include "cuda/backward/common/moves.cuh"

namespace deltarule::detail::gpu::backward::sm90 {
namespace {

constexpr int kThreads = 256;

__global__ void write_gate_gradients(const __grid_constant__ Work work) {
  const Problem& problem = work.problem;
  const ChunkHead place(work, problem.value_heads);
  const auto window = [&](const TokenView& view) {
    return TokenWindow(view, place.chunk, place.head, problem.value_dim);
  };
  const TokenWindow values = window(problem.v);
  const TokenWindow writes = window(problem.w);
  const TokenWindow d_values = window(work.gradients.v);
  const TokenWindow d_writes = window(work.plan.d_w.view);
  const auto d_residuals = RowWindow<1>::of(work.plan.d_residual, place.chunk, place.head);
  const int pieces = d_residuals.columns / kPiece;
  for (int index = thread_index(); index < place.chunk.rows * pieces; index += kThreads) {
    const int row = index / pieces;
    const int column = index % pieces * kPiece;
    const Piece d_residual = load_planes<1>(d_residuals.at(row, column), 0);
    Piece d_value = writes.load_piece(row, column);
    Piece d_write = values.load_piece(row, column);
#pragma unroll
    for (int channel = 0; channel < kPiece; ++channel) {
      d_value.at[channel] *= d_residual.at[channel];
      d_write.at[channel] *= d_residual.at[channel];
    }
    d_values.store_piece(row, column, d_value);
    d_writes.store_piece(row, column, d_write);
  }
}

}  // namespace

Status launch_write_gate_gradients(const Work& work, const Queue& queue) {
  return gpu::launch(write_gate_gradients, chunk_grid(work, work.problem.value_heads, kThreads),
                     queue, work);
}

}  // namespace deltarule::detail::gpu::backward::sm90
