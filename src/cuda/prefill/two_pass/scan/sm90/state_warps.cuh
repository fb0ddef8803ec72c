// The warps of a wgmma scan block that hold the state, a strip each.
#pragma once

#include "cuda/prefill/two_pass/scan/sm90/step_16bit.cuh"
#include "cuda/prefill/two_pass/scan/sm90/step_fp32.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm90 {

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

// These tell the compiler that a warp agrees, so descriptors stay in uniform registers.
__device__ __forceinline__ bool in_step(bool value) { return __any_sync(kFullWarp, value) != 0; }
__device__ __forceinline__ int in_step(int value) { return __shfl_sync(kFullWarp, value, 0); }

template <typename Element, int kPanels>
__device__ __forceinline__ void carry_state(const Problem& problem, const ScanShape& shape,
                                            int64_t read_slot, int strip) {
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

  // A full chunk that needs nothing but its products.
  const auto arrives_plain = [](const RingStage& next) {
    next.head().loaded.wait(next.phase());
    return (next.head().note.tokens == kChunk) & (next.record().grows == 0);
  };
  arrives_plain(stage);
#pragma unroll 1
  for (;; stage = stage.next()) {
    const int tokens = in_step(stage.head().note.tokens);
    bool steps = tokens == 0 || in_step(stage.record().grows != 0);
    if (!steps) {
      if (tokens < kChunk) {
        zero_rows_from(stage, tokens, shape.strips);
      }
      // A lone warp pays for every branch, so the hot loop has few.
#pragma unroll 1
      for (;; stage = stage.next()) {
        bool goes_on = false;
        const auto look_ahead = [&] {
          goes_on = in_step(
              static_cast<bool>(arrives_plain(stage.next()) & (stage.head().note.slot < 0)));
        };
        if constexpr (kIsFloat<Element>) {
          steps = !run_fp32_chunk(problem, stage, first_column, state, look_ahead);
        } else {
          run_16bit_chunk<Element>(problem, stage, first_column, state, look_ahead);
        }
        if (!goes_on) {
          break;
        }
        stage.head().computed.arrive();
      }
    }
    if (steps && tokens > 0) {
      step_tokens<Element>(problem, stage, own_column(), state);
      arrives_plain(stage.next());
    }
    const int64_t slot = stage.head().note.slot;
    stage.head().computed.arrive();
    if (in_step(slot >= 0)) {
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

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm90
