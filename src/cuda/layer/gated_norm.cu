// The gated norm. A warp takes a head's row at a time.
#include <algorithm>
#include <cstdint>

#include "cuda/layer/backend.hpp"
#include "cuda/ops/gated_norm.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/tile/reduce.cuh"
#include "cuda/tile/row.cuh"
#include "plan/decode.hpp"

namespace deltarule::detail::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kSpan = 128;  // a warp's channels at a time

// With kBf16, the rows and their gates are known to be bf16, which halves the instructions.
template <bool kVectorised, bool kBf16>
__device__ __forceinline__ void normalise_row(const Problem& problem, const TokenView& inputs,
                                              int64_t batch, int64_t row, int head) {
  using Raw = RawFour<kVectorised>;
  const GatedNorm& norm = problem.serving.norm;
  const int first = 4 * lane_index();
  const int count = problem.value_dim - first;
  const auto offset_in = [&](const TokenView& view) {
    return batch * view.batch_stride + row * view.token_stride + head * view.head_stride + first;
  };
  const auto type_of = [](const TokenView& view) { return kBf16 ? DELTARULE_BF16 : view.dtype; };
  const int64_t output = offset_in(problem.out);
  const Row source = row_at(inputs.data, type_of(inputs), offset_in(inputs));
  const Row gate_row = row_at(norm.gate.data, type_of(norm.gate), offset_in(norm.gate));
  const Row weight_row = row_at(norm.weight.data, norm.weight.dtype, first);
  // The first span, usually the only one, stays in registers.
  Raw raw_gates(gate_row, count);
  Raw raw_weights(weight_row, count);
  Four values = Raw(source, count).values();
  float squares = add_squares(0.0F, values);
#pragma unroll 1
  for (int base = kSpan; base < count; base += kSpan) {
    squares = add_squares(squares, Raw(source.from(base), count - base).values());
  }
  const float factor = inverse_rms(problem, warp_sum(squares));
#pragma unroll 1
  for (int base = 0; base < count; base += kSpan) {
    if (base > 0) {
      values = Raw(source.from(base), count - base).values();
      raw_gates = {gate_row.from(base), count - base};
      raw_weights = {weight_row.from(base), count - base};
    }
    const Four gates = raw_gates.values();
    const Four weights = raw_weights.values();
    const Four results = four_of([&](int index) {
      const float gate = weighted_gate(norm, gates.at[index], weights.at[index]);
      // The zeros of a skipped row stay zeros, whatever its gates hold.
      return values.at[index] == 0.0F ? 0.0F : values.at[index] * factor * gate;
    });
    store_elements<kVectorised>(problem.out.data, type_of(problem.out), output + base, results,
                                count - base);
  }
}

// The last rows come first, since they are the likeliest to be in L2.
template <bool kVectorised, bool kBf16 = false>
__global__ void __launch_bounds__(32 * kWarps)
    gated_norm_kernel(const __grid_constant__ Problem problem,
                      const __grid_constant__ TokenView inputs) {
  const auto tokens = static_cast<unsigned>(problem.tokens);
  const unsigned row = gridDim.x - 1 - blockIdx.x;
  const unsigned batch = row / tokens;
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  for (auto head = static_cast<int>(blockIdx.y * kWarps) + warp_index(); head < problem.value_heads;
       head += static_cast<int>(gridDim.y * kWarps)) {
    normalise_row<kVectorised, kBf16>(problem, inputs, batch, row - batch * tokens, head);
  }
}

}  // namespace

Status launch_gated_norm(const Problem& problem, const TokenView& source, const Queue& queue) {
  constexpr int64_t kBlocksToFillAMultiprocessor = 16;
  const int64_t rows = problem.batch * problem.tokens;
  if (rows == 0) {
    return {};
  }
  const int64_t head_groups =
      std::min(ceil_div(kBlocksToFillAMultiprocessor * queue.chip.multiprocessors, rows),
               ceil_div<int64_t>(problem.value_heads, kWarps));
  const bool vectorised = is_vectorised(problem) && is_vectorised(source);
  const bool is_bf16 =
      source.dtype == DELTARULE_BF16 && problem.serving.norm.gate.dtype == DELTARULE_BF16;
  const auto aligned = is_bf16 ? gated_norm_kernel<true, true> : gated_norm_kernel<true>;
  return launch(vectorised ? aligned : gated_norm_kernel<false>,
                {.blocks = {static_cast<unsigned>(rows), static_cast<unsigned>(head_groups)},
                 .threads = 32 * kWarps,
                 .overlaps_prior = true},
                queue, problem, source);
}

}  // namespace deltarule::detail::gpu
