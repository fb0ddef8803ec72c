// The warps of a wgmma scan block that hold the state, a strip each.
#pragma once

#include "cuda/sm80/sm90/narrow_chunk.cuh"
#include "cuda/sm80/sm90/split_chunk.cuh"

namespace deltarule::detail::sm80 {

// The rows after a short chunk may be another sequence's, and 0 x NaN is NaN. By all the state
// warps.
__device__ __forceinline__ void zero_rows_from(const RingStage& stage, int row, int strips) {
  constexpr int kZeroedBarrier = 2;
#pragma unroll 1
  for (int panel = stage.layout().erasing_keys; panel < stage.layout().bytes;
       panel += kPanelBytes) {
#pragma unroll 1
    for (int byte = row * kPanelRowBytes + 16 * thread_index(); byte < kPanelBytes;
         byte += 16 * 32 * strips) {
      *reinterpret_cast<uint4*>(stage.panels(panel).data + byte) = {};
    }
  }
  ptx::fence_async_proxy();
  ptx::sync_threads(kZeroedBarrier, 32 * strips);
}

template <typename Element, int kPanels>
__device__ __forceinline__ void carry_state(const Problem& problem, const ScanShape& shape,
                                            int64_t read_slot, bool prepared, int strip) {
  const int first_column = strip * kStripColumns;
  const auto own_column = [first_column] { return ptx::opaque(first_column) + 2 * quad_index(); };
  RingStage stage(shape);
  HeldState<kPanels> state;
  const StoredTiles initial(problem, problem.initial_state, stage.head().slice, own_column(),
                            read_slot);
  if (problem.initial_state.dtype == DELTARULE_BF16) {
    initial.load<Bf16>(state);
  } else {
    initial.load<float>(state);
  }

  int next_tokens = 0;
  bool next_steps = false;
  const auto receive = [&](const RingStage& next) {
    next.head().loaded.wait(next.lap());
    next_tokens = next.head().note.tokens;
    next_steps = next.record().grows != 0 || !prepared;
  };
  receive(stage);
#pragma unroll 1
  for (;; stage = stage.next()) {
    const int tokens = next_tokens;
    int64_t slot = -1;
    const auto look_ahead = [&] {
      slot = stage.head().note.slot;
      receive(stage.next());
    };
    bool steps = next_steps;
    if (tokens > 0 && !steps) [[likely]] {
      if (tokens < kChunk) [[unlikely]] {
        zero_rows_from(stage, tokens, shape.strips);
      }
      if constexpr (kIsFloat<Element>) {
        steps = !multiply_split_chunk(problem, stage, first_column, state, look_ahead);
      } else {
        multiply_narrow_chunk<Element>(problem, stage, first_column, state, look_ahead);
      }
    }
    if (tokens == 0) [[unlikely]] {
      slot = stage.head().note.slot;
    } else if (steps) [[unlikely]] {
      step_tokens<Element>(problem, stage, own_column(), state);
      look_ahead();
    }
    stage.head().computed.arrive();
    if (slot >= 0) [[unlikely]] {
      const StateView& view = tokens > 0 ? problem.checkpoints : problem.final_state;
      const StoredTiles tiles(problem, view, stage.head().slice, own_column(), slot);
      if (view.dtype == DELTARULE_BF16) {
        tiles.store<Bf16>(state);
      } else {
        tiles.store<float>(state);
      }
    }
    if (tokens == 0) {
      return;
    }
  }
}

}  // namespace deltarule::detail::sm80
