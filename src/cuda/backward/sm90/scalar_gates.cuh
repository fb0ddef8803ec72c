// The warps that finish the gates' gradients: two take the dot product of the states, and one sums.
#pragma once

#include "cuda/backward/sm90/scalar_stretch.cuh"
#include "cuda/ops/gate_gradients.cuh"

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
      const float dot = sum_lanes<1, 16>(dot_states(memory, warp));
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

// By one warp, 32 tokens at a time from the stretch's end.
__device__ __forceinline__ void write_unit_gates(const Work& work, const Item& item, int head,
                                                 int span, uint32_t phase, StretchMemory& memory) {
  const Plan& plan = work.plan;
  const auto record = [&](int chunk) {
    return record_of(work, kStretchChunks * item.stretch + chunk, head);
  };
  const float log2_decay =
      sum_lanes<1, 1>(plan.gates[record(lane_index() % 2)].log2_decay[kChunk - 1]);
  memory.dots_barriers.full.wait(phase);
  const float carried =
      lane_index() < kDotWarps ? memory.carried[lane_index()] * ptx::exp2(log2_decay) : 0.0F;
  // From the pairs that reach past the stretch's end, and then from the tokens already passed.
  float passed = sum_lanes<1, 16>(
      carried + (lane_index() < kProductWarps ? memory.leaving[lane_index()] : 0.0F));
  float d_bias = 0;
  float d_rate = 0;
#pragma unroll 1
  for (int token = kStretch - 1 - lane_index(); token >= 0; token -= 32) {
    const TokenGates& gates = plan.gates[record(token / kChunk)];
    const float beta = gates.beta[token % kChunk];
    const float gate_slope = gates.gate_slope[token % kChunk];
    const float rate_slope = gates.rate_slope[token % kChunk];
    float d_log_decay = memory.running[token];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float later = __shfl_up_sync(kFullWarp, d_log_decay, distance);
      d_log_decay += lane_index() >= distance ? later : 0.0F;
    }
    d_log_decay += passed;
    passed = __shfl_sync(kFullWarp, d_log_decay, 31);
    d_bias += d_log_decay * gate_slope;
    d_rate += d_log_decay * rate_slope;

    // The parts have every value head, so no head is shared.
    const auto store = [&](const TokenView& view, float value) {
      const int64_t offset = item.first.batch * view.batch_stride + head * view.head_stride +
                             (item.first.first_row + token) * view.token_stride + span;
      if (view.present() && token < item.first.rows + item.second_rows) {
        store_gate_gradient(view, offset, value);
      }
    };
    store(plan.d_g.view, d_log_decay * gate_slope);
    store(plan.d_beta.view, beta_gradient(work.problem, memory.written[token], beta));
  }
  memory.dots_barriers.empty.arrive();
  if (plan.parameter_parts != 0) {
    d_bias = sum_lanes<1, 16>(d_bias);
    d_rate = sum_lanes<1, 16>(d_rate);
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
