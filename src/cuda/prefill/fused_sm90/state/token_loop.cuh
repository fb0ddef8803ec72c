// The plain recurrence in fp32, for a chunk that the tensor-core form cannot hold: a gate out of
// range, or keys that make the system grow. It is slow, and gives what is written.
#pragma once

#include "cuda/ops/token.cuh"
#include "cuda/prefill/fused_sm90/state/io.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

__device__ __forceinline__ Token token_of(const Chunk& chunk, int token) {
  return {chunk.batch, chunk.row + token, chunk.head};
}

// A token's 128 channels across a warp: lane l has channels l, l + 32, l + 64 and l + 96.
struct SpreadRow {
  float entries[4];

  // Without the tensor every entry is `absent`; a scalar fills the row. Zeros follow a row's keys.
  __device__ __forceinline__ static SpreadRow load(const TokenView& view, int keys,
                                                   const Chunk& chunk, int token, float absent,
                                                   const Lane& lane) {
    SpreadRow row{{absent, absent, absent, absent}};
    if (view.present()) {
      const ChannelRow channels = token_of(chunk, token).of(view);
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const int key = view.per_channel ? 32 * part + lane.index : 0;
        row.entries[part] = key < keys ? channels[key] : 0.0F;
      }
    }
    return row;
  }

  __device__ __forceinline__ void normalise() {
    float squares = 0.0F;
#pragma unroll
    for (const float entry : entries) {
      squares += entry * entry;
    }
    const float factor = inverse_norm(warp_sum(squares));
#pragma unroll
    for (float& entry : entries) {
      entry *= factor;
    }
  }

  // Calls visit(state entry, its column as 0 or 1, this row's entry for its key).
  template <typename Visit>
  __device__ __forceinline__ void sweep(State& state, const Lane& lane, const Visit& visit) const {
#pragma unroll
    for (int key = 0; key < 4 * kKeySteps; ++key) {
      const float entry =
          __shfl_sync(kFullWarp, entries[key / 8], key % 8 / 2 * 8 + key % 2 + lane.column());
      visit(state[key / 2 * 4 + key % 2], 0, entry);
      visit(state[key / 2 * 4 + key % 2 + 2], 1, entry);
    }
  }

  // S^T times this row, for the thread's two columns.
  __device__ __forceinline__ void read(float (&sums)[2], State& state, const Lane& lane) const {
    sums[0] = sums[1] = 0.0F;
    sweep(state, lane, [&](float& held, int column, float entry) { sums[column] += held * entry; });
#pragma unroll
    for (float& sum : sums) {
      sum = quad_sum(sum);
    }
  }
};

// S = exp(g) S
__device__ __forceinline__ void decay_state(State& state, const Problem& problem,
                                            const Chunk& chunk, int token, const Lane& lane) {
  const int head = chunk.decay_head;
  const float rate = gate_rate(problem, head);
  SpreadRow decay = SpreadRow::load(problem.g, problem.key_dim, chunk, token, 0.0F, lane);
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    const float bias = load_parameter(problem.dt_bias, head, 32 * part + lane.index);
    decay.entries[part] = ptx::exp2(kLog2E * log_decay(problem, decay.entries[part], rate, bias));
  }
  decay.sweep(state, lane, [](float& held, int, float factor) { held *= factor; });
}

// The place of a token's value and then of its output, in this thread's column 0 or 1.
template <typename Shape>
__device__ __forceinline__ auto& staged(const Stage<Shape>& stage, int token, int column,
                                        const Lane& lane) {
  return stage.tiles.values[lane.group].template at<typename Shape::Value>(
      token, lane.warp * kBlock + lane.row() + 8 * column);
}

// S += k (w v - S^T (b k))^T
template <typename Shape>
__device__ __forceinline__ void write_token(State& state, const Problem& problem,
                                            const Stage<Shape>& stage, int token,
                                            const Lane& lane) {
  const Chunk& chunk = stage.notes.chunk;
  SpreadRow key = SpreadRow::load(problem.k, problem.key_dim, chunk, token, 0.0F, lane);
  if (problem.l2_norm) {
    key.normalise();
  }
  SpreadRow eraser = SpreadRow::load(problem.beta, problem.key_dim, chunk, token, 1.0F, lane);
  float beta = 1.0F;
#pragma unroll
  for (int part = 0; part < 4; ++part) {
    beta = problem.beta.present() ? erase_gate(problem, eraser.entries[part]) : 1.0F;
    eraser.entries[part] = beta * key.entries[part];
  }
  float update[2];
  eraser.read(update, state, lane);
#pragma unroll
  for (int column = 0; column < 2; ++column) {
    const auto load = [&](const TokenView& view) {
      return load_element(view.data, view.dtype,
                          view.offset(chunk.batch, chunk.row + token, chunk.head) +
                              value_column(chunk, lane) + 8 * column);
    };
    float written = 0.0F;
    if (!is_transition<Shape>() && value_column(chunk, lane) < problem.value_dim) {
      written = Shape::kLayer ? static_cast<float>(staged(stage, token, column, lane)) *
                                    (Shape::kChannelGates ? 1.0F : beta)
                              : load(problem.v) * (Shape::kChannelGates ? load(problem.w) : beta);
    }
    update[column] = written - update[column];
  }
  key.sweep(state, lane,
            [&](float& held, int column, float entry) { held += entry * update[column]; });
}

template <typename Shape>
__device__ __forceinline__ void run_token_loop(State& state, const Problem& problem,
                                               const Stage<Shape>& stage, const Lane& lane) {
  const Chunk& chunk = stage.notes.chunk;
#pragma unroll 1
  for (int token = 0; token < chunk.count; ++token) {
    if (problem.g.present()) {
      decay_state(state, problem, chunk, token, lane);
    }
    write_token(state, problem, stage, token, lane);
    if (!is_silent<Shape>(chunk)) {
      SpreadRow query = SpreadRow::load(problem.q, problem.key_dim, chunk, token, 0.0F, lane);
      if (problem.l2_norm) {
        query.normalise();
      }
      float outputs[2];
      query.read(outputs, state, lane);  // o = S^T q
#pragma unroll
      for (int column = 0; column < 2 && lane.column() == 0; ++column) {
        staged(stage, token, column, lane) =
            static_cast<typename Shape::Value>(outputs[column] * static_cast<float>(problem.scale));
      }
    }
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
