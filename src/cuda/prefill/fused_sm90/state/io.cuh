// A state warpgroup holds 64 value columns of S, transposed, as wgmma accumulators: a thread has
// 32 keys of each of two columns. This moves them between registers and memory.
#pragma once

#include "cuda/prefill/fused_sm90/pipeline.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

using State = float[8 * kKeySteps];

__device__ __forceinline__ int first_value_column(const Chunk& chunk, const Lane& warp) {
  return chunk.column + warp.group * kGroupColumns + warp.warp * kBlock;
}

// The first of this thread's value columns; the other is 8 further.
__device__ __forceinline__ int value_column(const Chunk& chunk, const Lane& lane) {
  return first_value_column(chunk, lane) + lane.row();
}

template <bool kStore, typename Stored>
__device__ __forceinline__ void move_element(float& value, Stored* address) {
  if constexpr (kStore) {
    *address = static_cast<Stored>(value);
  } else {
    value = static_cast<float>(*address);
  }
}

template <bool kStore, typename Stored>
__device__ __forceinline__ void move_pair(float* values, Stored* address) {
  if constexpr (std::is_same_v<Stored, float> && kStore) {
    *reinterpret_cast<float2*>(address) = make_float2(values[0], values[1]);
  } else if constexpr (kStore) {
    *reinterpret_cast<uint32_t*>(address) = pack<Bf16>(values[0], values[1]);
  } else {
    const float2 pair = std::is_same_v<Stored, float>
                            ? *reinterpret_cast<const float2*>(address)
                            : unpack<Bf16>(*reinterpret_cast<const uint32_t*>(address));
    values[0] = pair.x;
    values[1] = pair.y;
  }
}

template <bool kStore, typename Stored>
__device__ __forceinline__ void move_state_as(State& state, const StateView& view, int64_t offset,
                                              int keys) {
  Stored* address = static_cast<Stored*>(view.data) + offset;
  if (view.value_stride == 1) {
    const int64_t key_stride = view.key_stride;
#pragma unroll
    for (int key = 0; key < 4 * kKeySteps; ++key) {
      if (key / 4 * kBlock < keys) {
        move_element<kStore>(state[key / 2 * 4 + key % 2], address);
        move_element<kStore>(state[key / 2 * 4 + key % 2 + 2], address + 8);
      }
      address += key % 2 == 0 ? key_stride : 7 * key_stride;
    }
  } else {
    Stored* const columns[2] = {address, address + 8 * view.value_stride};
#pragma unroll
    for (int pair = 0; pair < 4 * kKeySteps; ++pair) {
      if (pair / 4 * kBlock < keys) {
        move_pair<kStore>(state + 2 * pair, columns[pair % 2] + pair / 2 * 8);
      }
    }
  }
}

// The keys of a stored state in this thread's columns. Only a split's boundaries keep the padding.
__device__ __forceinline__ int stored_keys(const Problem& problem, bool padded, const Chunk& chunk,
                                           const Lane& lane) {
  if (padded) {
    return kHeadDim;
  }
  return first_value_column(chunk, lane) < problem.value_dim ? problem.key_dim : 0;
}

template <bool kStore>
__device__ __forceinline__ void move_state(State& state, const StateView& view, int slot, int keys,
                                           const Chunk& chunk, const Lane& lane) {
  const int64_t offset = view.offset(slot, chunk.head) + lane.column() * view.key_stride +
                         value_column(chunk, lane) * view.value_stride;
  if (view.dtype == DELTARULE_F32) {
    move_state_as<kStore, float>(state, view, offset, keys);
  } else {
    move_state_as<kStore, Bf16>(state, view, offset, keys);
  }
}

__device__ __forceinline__ void start_state(State& state, const Arguments& arguments,
                                            const Chunk& chunk, const Lane& lane) {
#pragma unroll
  for (float& entry : state) {
    entry = 0.0F;
  }
  if (chunk.start_slot >= 0) {
    const Problem& problem = arguments.problem;
    const bool aside = chunk.has(Chunk::kFromBoundary);
    move_state<false>(
        state, aside ? arguments.schedule.boundaries : problem.initial_state, chunk.start_slot,
        stored_keys(problem, aside && !arguments.starts_from_copy, chunk, lane), chunk, lane);
  } else if (chunk.has(Chunk::kTransition)) {
    const int diagonal = value_column(chunk, lane) - lane.column();
#pragma unroll
    for (int e = 0; e < 8 * kKeySteps; ++e) {
      state[e] = diagonal == 8 * (e / 4 - e / 2 % 2) + e % 2 ? 1.0F : 0.0F;
    }
  }
}

__device__ __forceinline__ void save_state(State& state, const Arguments& arguments,
                                           const Chunk& chunk, const Lane& lane) {
  const int end_slot = chunk.has(Chunk::kLast) ? chunk.end_slot : -1;
  const Problem& problem = arguments.problem;
  const bool summarises = arguments.pass == Pass::kSummaries;
  const int keys = stored_keys(problem, summarises, chunk, lane);
  const StateView& ends = summarises ? arguments.schedule.boundaries : problem.final_state;
  // A loop keeps one copy of the stores.
#pragma unroll 1
  for (int target = chunk.checkpoint_slot >= 0 ? 0 : 1; target < (end_slot >= 0 ? 2 : 1);
       ++target) {
    move_state<true>(state, target == 0 ? problem.checkpoints : ends,
                     target == 0 ? chunk.checkpoint_slot : end_slot, keys, chunk, lane);
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
