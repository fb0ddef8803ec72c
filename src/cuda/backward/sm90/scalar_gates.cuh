// The warps that finish the gates' gradients: two take the dot product of the states, and one sums.
#pragma once

#include "cuda/backward/sm90/scalar_stretch.cuh"
#include "cuda/ops/gate_gradients.cuh"
#include "cuda/tile/row.cuh"

namespace deltarule::detail::gpu::backward::sm90 {

// This lane's part of S . dS, which is the trace of a product.
__device__ __forceinline__ float dot_states(StretchMemory& memory, int warp) {
  constexpr int kBlocks = kTileBlocks * kTileBlocks / kDotWarps;
  Block product;
#pragma unroll 4
  for (int block = 0; block < kBlocks; ++block) {
    add_product(product, left(Packed<1>{memory.state}.block(warp * kBlocks + block)),
                right(Packed<1>{memory.adjoint}.block(warp * kBlocks + block).transposed()));
  }
  const float even = product[0] + product[6];
  const float odd = product[1] + product[7];
  return own_row(0) == own_column(0) ? even : own_row(0) == own_column(1) ? odd : 0.0F;
}

// This has warps of its own, since the next states cannot be loaded until it is done.
__device__ __forceinline__ void share_state_dots(const Work& work, StretchMemory& memory,
                                                 int warp) {
  uint32_t phase = 0;
  for_each_item(work, [&](const Item& /*item*/) {
#pragma unroll 1
    for (int left = work.plan.item_units; left > 0; --left, ++phase) {
      memory.state_barriers.full.wait(phase);
      memory.adjoint_barriers.full.wait(phase);
      const float dot = warp_sum(dot_states(memory, warp));
      memory.state_barriers.empty.arrive();
      memory.adjoint_barriers.empty.arrive();
      memory.dots_barriers.wait_empty(phase);
      if (lane_index() == 0) {
        memory.carried[warp] = dot;
      }
      memory.dots_barriers.full.arrive();
    }
  });
}

// By one warp, four tokens to a lane. The next unit soon needs the dots' room, so nothing waits for
// global memory while this holds it.
__device__ __forceinline__ void write_unit_gates(const Work& work, const Item& item, int head,
                                                 int span, uint32_t phase, StretchMemory& memory) {
  const Plan& plan = work.plan;
  const auto record = [&](int chunk) {
    return record_of(work, kStretchChunks * item.stretch + chunk, head);
  };
  const float log2_decay =
      sum_lanes<1, 1>(plan.gates[record(lane_index() % 2)].log2_decay[kChunk - 1]);
  const int first = 4 * lane_index();
  const TokenGates& gates = plan.gates[record(first / kChunk)];
  const Four beta = load_four(gates.beta + first % kChunk);
  const Four gate_slope = load_four(gates.gate_slope + first % kChunk);
  const Four rate_slope = load_four(gates.rate_slope + first % kChunk);

  memory.dots_barriers.full.wait(phase);
  const float carried = lane_index() < kDotWarps ? memory.carried[lane_index()] : 0.0F;
  const float leaving = lane_index() < kProductWarps ? memory.leaving[lane_index()] : 0.0F;
  const Four running = load_four(memory.running + first);
  const Four written = load_four(memory.written + first);
  memory.dots_barriers.empty.arrive();

  // From the pairs that reach past the stretch's end, and then from the later tokens.
  const float later = __shfl_down_sync(
      kFullWarp, suffix_sum(running.at[3] + running.at[2] + running.at[1] + running.at[0]), 1);
  float d_log_decay =
      warp_sum(fmaf(carried, ptx::exp2(log2_decay), leaving)) + (lane_index() < 31 ? later : 0.0F);
  float d_bias = 0;
  float d_rate = 0;
  Four d_gate;
#pragma unroll
  for (int token = 3; token >= 0; --token) {
    d_log_decay += running.at[token];
    d_bias += d_gate.at[token] = d_log_decay * gate_slope.at[token];
    d_rate += d_log_decay * rate_slope.at[token];
  }

  // The parts have every value head, so no head is shared.
  const auto store = [&](const TokenView& view, const Four& values) {
    const int rows = view.present() ? item.first.rows + item.second_rows - first : 0;
    int64_t offset = item.first.batch * view.batch_stride + head * view.head_stride +
                     (item.first.first_row + first) * view.token_stride + span;
#pragma unroll
    for (int token = 0; token < 4; ++token, offset += view.token_stride) {
      if (token < rows) {
        store_gate_gradient(view, offset, values.at[token]);
      }
    }
  };
  store(plan.d_g.view, d_gate);
  store(plan.d_beta.view, four_of([&](int token) {
          return beta_gradient(work.problem, written.at[token], beta.at[token]);
        }));
  if (plan.parameter_parts != 0) {
    d_bias = warp_sum(d_bias);
    d_rate = warp_sum(d_rate);
    if (const int chunk = lane_index(); chunk < kStretchChunks) {
      plan.d_dt_bias[record(chunk) * plan.spans + span] = chunk == 0 ? d_bias : 0.0F;
      plan.d_a_log[record(chunk) * plan.spans + span] = chunk == 0 ? d_rate : 0.0F;
    }
  }
}

__device__ __forceinline__ void write_gates(const Work& work, StretchMemory& memory) {
  uint32_t phase = 0;
  for_each_item(work, [&](const Item& item) {
    for_each_unit(work, item, [&](int head, int span) {
      write_unit_gates(work, item, head, span, phase++, memory);
    });
  });
}

}  // namespace deltarule::detail::gpu::backward::sm90
