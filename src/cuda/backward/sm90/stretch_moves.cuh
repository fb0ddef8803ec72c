// The two warps beside the products: one moves the data, and one writes the gates' gradients.
#pragma once

#include "cuda/backward/activations.cuh"
#include "cuda/backward/moves.cuh"
#include "cuda/backward/sm90/stretch.cuh"

namespace deltarule::detail::backward {

// By one thread, which fills the buffers in the order that they come free. The last two groups are
// needed at once, so they wait in L2.
class StretchMover {
 public:
  __device__ __forceinline__ StretchMover(const StretchMaps& maps, const Work& work,
                                          StretchMemory& memory)
      : maps_(maps), work_(work), memory_(memory) {}

  __device__ __forceinline__ void run() {
    for_each_item(work_, [&](const Item& item) {
      bool needs_keys = true;
      for_each_unit(work_, item, [&](int head, int span) {
        move_unit(item, head, span, needs_keys);
        if (needs_keys) {
          change_keys(item);
        }
        needs_keys = false;
      });
    });
    store_keys();
  }

 private:
  // Calls body(tile, its address, its box) for each panel of `count` tiles from `first` on.
  template <typename Body>
  __device__ __forceinline__ void for_panels(const StretchTiles& first, int count, const Item& item,
                                             int head, int span, const Body& body) const {
#pragma unroll 1
    for (int panel = 0; panel < 4 * count; ++panel) {
      body(panel / 4, first[0].address + panel * kPanelBytes,
           RowMap::box(work_, item.chunk(panel / 2 % 2), head,
                       span * kWide + panel % 2 * kPanelColumns));
    }
  }

  __device__ __forceinline__ void move_unit(const Item& item, int head, int span, bool needs_keys) {
    const Plan& plan = work_.plan;
    const int64_t offset =
        record_of(work_, item.stretch, head) * plan.state_bytes() + span * kWideStateBytes;
    const auto move_state = [&](Handover& handover, std::byte* buffer, const std::byte* all) {
      handover.await_free(units_);
      handover.fill(kWideStateBytes,
                    [&] { ptx::load_bytes(buffer, all + offset, kWideStateBytes, handover.full); });
    };
    const auto prefetch = [](const RowMap* maps) {
      return [maps](int tile, uint32_t, const ptx::DeepBox& box) {
        ptx::prefetch_box(maps[tile].map, box);
      };
    };
    for_panels(memory_.d_out, 3, item, head, span, prefetch(maps_.rows));
    move_state(memory_.state_turn, memory_.state, plan.states);
    for_panels(memory_.query, needs_keys ? 2 : 0, item, item.key_head, 0, prefetch(maps_.keys));
    move_state(memory_.adjoint_turn, memory_.adjoint, plan.adjoints);

    Handover& rows = memory_.rows_turn;
    rows.await_free(units_++);
    rows.fill(3 * sizeof(StretchTiles) + sizeof(memory_.scales), [&] {
#pragma unroll
      for (int chunk = 0; chunk < kStretchChunks; ++chunk) {
        const TokenGates& gates =
            plan.gates[record_of(work_, kStretchChunks * item.stretch + chunk, head)];
        ptx::load_bytes(&memory_.scales[chunk], gates.query_norm, sizeof(TokenScales), rows.full);
      }
      for_panels(memory_.d_out, 3, item, head, span,
                 [&](int tile, uint32_t address, const ptx::DeepBox& box) {
                   ptx::load_box(address, maps_.rows[tile].map, box, rows.full);
                 });
    });
  }

  __device__ __forceinline__ void store_keys() const {
    if (items_ == 0) {
      return;
    }
    memory_.keys_turn.await_free(items_);
    for_panels(memory_.query, 2, held_, held_.key_head, 0,
               [&](int tile, uint32_t address, const ptx::DeepBox& box) {
                 if (tile == 0 ? work_.gradients.q.present() : work_.gradients.k.present()) {
                   ptx::store_box(maps_.d_keys[tile].map, box, address);
                 }
               });
    ptx::wait_box_stores();
  }

  __device__ __forceinline__ void change_keys(const Item& item) {
    store_keys();
    memory_.keys_turn.fill(2 * sizeof(StretchTiles), [&] {
      for_panels(memory_.query, 2, item, item.key_head, 0,
                 [&](int tile, uint32_t address, const ptx::DeepBox& box) {
                   ptx::load_box(address, maps_.keys[tile].map, box, memory_.keys_turn.full);
                 });
    });
    held_ = item;
    ++items_;
  }

  const StretchMaps& maps_;
  const Work& work_;
  StretchMemory& memory_;
  Item held_{};  // whose keys are in shared memory
  uint32_t items_ = 0;
  uint32_t units_ = 0;
};

// This lane's part of S . dS, which is the trace of a product.
__device__ __forceinline__ float dot_states(StretchMemory& memory) {
  Block product;
#pragma unroll 1
  for (int block = 0; block < kWideBlocks * kWideBlocks; ++block) {
    add_product(product, left(Packed<1>{memory.state}.block(block)),
                right(Packed<1>{memory.adjoint}.block(block).transposed()));
  }
  const float even = product[0] + product[6];
  const float odd = product[1] + product[7];
  return own_row(0) == own_column(0) ? even : own_row(0) == own_column(1) ? odd : 0.0F;
}

// By one warp, 32 tokens at a time from the stretch's end.
__device__ __forceinline__ void write_unit_gates(const Work& work, const Item& item, int head,
                                                 int span, uint32_t turn, StretchMemory& memory) {
  const Plan& plan = work.plan;
  const auto record = [&](int chunk) {
    return record_of(work, kStretchChunks * item.stretch + chunk, head);
  };
  const float log2_decay =
      sum_lanes<1, 1>(plan.gates[record(lane_index() % 2)].log2_decay[kChunk - 1]);
  memory.state_turn.full.wait(turn);
  memory.adjoint_turn.full.wait(turn);
  const float carried = dot_states(memory) * ptx::exp2(log2_decay);
  memory.state_turn.free.arrive();
  memory.adjoint_turn.free.arrive();

  memory.dots_full.wait(turn);
  // From the pairs that reach past the stretch's end, and then from the tokens already passed.
  float passed =
      sum_lanes<1, 16>(carried + (lane_index() < 8 ? memory.leaving[lane_index()] : 0.0F));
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
  uint32_t turn = 0;
  for_each_item(work, [&](const Item& item) {
    for_each_unit(work, item, [&](int head, int span) {
      write_unit_gates(work, item, head, span, turn++, memory);
    });
  });
}

}  // namespace deltarule::detail::backward
