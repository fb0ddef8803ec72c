// A state warpgroup holds 64 value columns of S, transposed, as wgmma accumulators: a thread has
// 32 keys of each of two columns. This moves them between registers and memory.
#pragma once

#include "cuda/prefill/fused_sm90/pipeline.cuh"
#include "cuda/tile/state_format.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

using State = Accumulator<kHeadDim>;

__device__ __forceinline__ int first_value_column(const Chunk& chunk, const Lane& warp) {
  return chunk.column + warp.group * kGroupColumns + warp.warp * kBlock;
}

// The first of this thread's value columns; the other is 8 further.
__device__ __forceinline__ int value_column(const Chunk& chunk, const Lane& lane) {
  return first_value_column(chunk, lane) + lane.row();
}

// A load leaves the keys from `keys` on, which must be zeros.
template <bool kStore, typename Stored>
__device__ __forceinline__ void move_state_as(State& state, const StateView& view, int64_t offset,
                                              int keys) {
  const StateFormat format(view.dtype, kStore && !kIsFloat<Stored> ? view.rounding_seed : nullptr);
  // 16-bit entries are loaded as bits and widened afterwards, or each load would be waited for.
  constexpr bool kWidens = !kStore && !kIsFloat<Stored>;
  const auto widen = [&](float bits) { return unpack_state(__float_as_uint(bits), view.dtype); };
  // Two entries, to or from `first` and `second`.
  const auto move_apart = [&](float& low, float& high, Stored& first, Stored& second) {
    if constexpr (kIsFloat<Stored> && kStore) {  // first to leave L2, ahead of the states to come
      __stcs(&first, low);
      __stcs(&second, high);
    } else if constexpr (kIsFloat<Stored>) {
      low = first;
      high = second;
    } else if constexpr (kStore) {
      const uint32_t pair = format.packed(low, high);
      first = static_cast<Stored>(pair);
      second = static_cast<Stored>(pair >> 16U);
    } else {
      low = __uint_as_float(first);
      high = __uint_as_float(second);
    }
  };
  const auto move_together = [&](float& low, float& high, Stored* address) {
    auto& stored = *reinterpret_cast<PairIn<Stored>*>(address);
    if constexpr (kStore) {
      stored = format.pair<Stored>(low, high);
    } else if constexpr (kIsFloat<Stored>) {
      const float2 pair = stored;
      low = pair.x;
      high = pair.y;
    } else {
      low = __uint_as_float(stored);
    }
  };
  Stored* address = static_cast<Stored*>(view.data) + offset;
  if (view.value_stride == 1) {
    const int64_t key_stride = view.key_stride;
#pragma unroll
    for (int key = 0; key < 4 * kKeySteps; ++key) {
      if (key / 4 * kBlock < keys) {
        const int entry = key / 2 * 4 + key % 2;
        move_apart(state[entry], state[entry + 2], address[0], address[8]);
      }
      address += key % 2 == 0 ? key_stride : 7 * key_stride;
    }
    if constexpr (kWidens) {
#pragma unroll
      for (float& entry : state.entries) {
        entry = widen(entry).x;
      }
    }
  } else {
    Stored* const columns[2] = {address, address + 8 * view.value_stride};
#pragma unroll
    for (int pair = 0; pair < 4 * kKeySteps; ++pair) {
      if (pair / 4 * kBlock < keys) {
        move_together(state[2 * pair], state[2 * pair + 1], columns[pair % 2] + pair / 2 * 8);
      }
    }
    if constexpr (kWidens) {
#pragma unroll
      for (int pair = 0; pair < 4 * kKeySteps; ++pair) {
        const float2 entries = widen(state[2 * pair]);
        state[2 * pair] = entries.x;
        state[2 * pair + 1] = entries.y;
      }
    }
  }
}

// The keys of a stored state in this thread's columns.
__device__ __forceinline__ int stored_keys(const Problem& problem, const Chunk& chunk,
                                           const Lane& lane) {
  return first_value_column(chunk, lane) < problem.value_dim ? problem.key_dim : 0;
}

// Of this thread.
__device__ __forceinline__ int64_t first_entry(const StateView& view, int slot, const Chunk& chunk,
                                               const Lane& lane) {
  return view.offset(slot, chunk.head) + lane.column() * view.key_stride +
         value_column(chunk, lane) * view.value_stride;
}

template <bool kStore>
__device__ __forceinline__ void move_state(State& state, const StateView& view, int slot, int keys,
                                           const Chunk& chunk, const Lane& lane) {
  const int64_t offset = first_entry(view, slot, chunk, lane);
  with_state_width(view.dtype, [&]<typename Stored>(Stored) {
    move_state_as<kStore, Stored>(state, view, offset, keys);
  });
}

template <typename Shape>
__device__ __forceinline__ void start_state(State& state, const Arguments& arguments,
                                            const Chunk& chunk, const Lane& lane) {
#pragma unroll
  for (float& entry : state.entries) {
    entry = 0.0F;
  }
  if (!Shape::kSummarises && chunk.start_slot >= 0) {
    const Problem& problem = arguments.problem;
    const bool aside = chunk.has(Chunk::kFromBoundary);
    move_state<false>(state, aside ? arguments.schedule.boundaries : problem.initial_state,
                      chunk.start_slot, stored_keys(problem, chunk, lane), chunk, lane);
  } else if (is_transition<Shape>()) {
    const int diagonal = value_column(chunk, lane) - lane.column();
#pragma unroll
    for (int e = 0; e < State::kEntries; ++e) {
      state[e] = diagonal == 8 * (e / 4 - e / 2 % 2) + e % 2 ? 1.0F : 0.0F;
    }
  }
}

// A summary that starts late needs no M but its norm.
template <typename Shape>
__device__ __forceinline__ void save_summary(State& state, const Schedule& schedule,
                                             const Chunk& chunk, const Lane& lane) {
  if (!is_transition<Shape>() || chunk.window < 0) {
    const StateView& view = schedule.boundaries;
    const int slot = chunk.end_slot + (is_transition<Shape>() ? 1 : 0);
    move_state_as<true, float>(state, view, first_entry(view, slot, chunk, lane), kHeadDim);
  }
}

__device__ __forceinline__ void save_state(State& state, const Problem& problem, const Chunk& chunk,
                                           const Lane& lane) {
  const int end_slot = chunk.has(Chunk::kLast) ? chunk.end_slot : -1;
  const int keys = stored_keys(problem, chunk, lane);
  // A loop keeps one copy of the stores.
#pragma unroll 1
  for (int target = chunk.checkpoint_slot >= 0 ? 0 : 1; target < (end_slot >= 0 ? 2 : 1);
       ++target) {
    pin(state);  // or the roundings leave the loop, and take every register
    move_state<true>(state, target == 0 ? problem.checkpoints : problem.final_state,
                     target == 0 ? chunk.checkpoint_slot : end_slot, keys, chunk, lane);
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
