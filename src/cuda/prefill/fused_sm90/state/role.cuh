// The state role: runs the block's chunks in order, and moves states in and out between items.
#pragma once

#include "cuda/prefill/fused_sm90/state/channel_step.cuh"
#include "cuda/prefill/fused_sm90/state/step.cuh"
#include "cuda/prefill/fused_sm90/state/stream_k.cuh"
#include "cuda/prefill/fused_sm90/state/token_loop.cuh"
#include "cuda/prefill/fused_sm90/state/window.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

enum class Stop : uint8_t {
  kSaves,      // the chunk is done, and its state is wanted
  kTokenLoop,  // the chunk needs the token loop
  kOtherKind,  // the chunk is the first with outputs after silent ones
};

// Real arithmetic frees ptxas to hold the state in other registers on either side. Without it,
// half of the state moves to and fro in every chunk.
template <typename Shape>
__device__ __forceinline__ void rehouse(State& state) {
#pragma unroll
  for (float& entry : state.entries) {
    entry += 0.0F;
  }
  pin(state);
}

// The hot loop. It does not release the chunk on which it stops.
template <bool kOutputs, typename Shape>
__device__ __forceinline__ Stop run_chunks(State& state, float& unit, Pipeline<Shape>& pipeline,
                                           uint32_t& number, const Lane& lane) {
  for (;; ++number) {
    const Stage<Shape> stage = pipeline.stage(number);
    stage.notes.prepared.wait(stage.phase);
    const Chunk chunk = stage.notes.chunk;
    float whole_decay = 0;
    if constexpr (!Shape::kChannelDecay) {
      whole_decay = stage.notes.decay.end.whole;
    }
    if (!kOutputs && !is_silent<Shape>(chunk)) {
      return Stop::kOtherKind;
    }
    if (Shape::kChannelDecay ? chunk.has(Chunk::kTokenLoop) : whole_decay < 0) {
      return Stop::kTokenLoop;
    }
    if constexpr (Shape::kChannelDecay) {
      run_blocks<kOutputs>(state, chunk, stage, lane);
    } else {
      run_chunk<kOutputs>(state, unit, chunk, whole_decay, stage, lane);
    }
    if (chunk.has(Chunk::kSaves)) {
      return Stop::kSaves;
    }
    stage.release();
  }
}

// Passes on the state after a chunk to whatever wants it.
template <typename Shape>
__device__ __forceinline__ void deliver(State& state, const Arguments& arguments,
                                        const Chunk& chunk, Pipeline<Shape>& pipeline,
                                        const Lane& lane) {
  if constexpr (Shape::kSummarises) {
    if (chunk.has(Chunk::kLast)) {
      save_summary<Shape>(state, arguments.schedule, chunk, lane.afresh());
      if (chunk.window >= 0) {
        record_norm<Shape>(state, arguments.schedule, chunk, lane.afresh());
      }
    }
  } else {
    if (chunk.has(Chunk::kSaves) && chunk.has(Chunk::kBeforeWindow)) {
      check_window<Shape>(state, arguments.schedule, chunk, lane.afresh());
    }
    save_state(state, arguments.problem, chunk, lane.afresh());
    if (chunk.has(Chunk::kLast) && chunk.has(Chunk::kStoresPartial)) {
      store_partial_state<Shape::kHalves>(state, arguments, pipeline.notes[0].scheduler.ticket,
                                          lane.afresh());
    }
  }
}

template <typename Shape>
__device__ __forceinline__ void run_states(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                           const Lane& lane) {
  const Problem& problem = arguments.problem;
  State state;
  for (uint32_t number = 0;; ++number) {
    const Stage<Shape> first = pipeline.stage(number);
    const Chunk& chunk = first.notes.chunk;
    first.notes.loaded.wait(first.phase);
    if (chunk.has(Chunk::kNoMore)) {
      return;
    }
    if (chunk.has(Chunk::kFirst)) {
      if (!Shape::kSummarises && chunk.has(Chunk::kLoadsPartial)) {
        load_partial_state(state, arguments, pipeline.notes[0].scheduler.ticket, lane.afresh());
      } else {
        start_state<Shape>(state, arguments, chunk, lane.afresh());
      }
    }

    rehouse<Shape>(state);
    float unit = 1.0F;
    Stop stop = Stop::kOtherKind;
    if constexpr (Shape::kHalves == 1) {
      stop = run_chunks<false>(state, unit, pipeline, number, lane.afresh());
    }
    if constexpr (!Shape::kSummarises) {
      if (stop == Stop::kOtherKind) {
        stop = run_chunks<true>(state, unit, pipeline, number, lane.afresh());
      }
    }
    state.part<Shape::kSteps * kBlock>(0) *= unit;
    rehouse<Shape>(state);
    const Stage<Shape> last = pipeline.stage(number);
    if (stop == Stop::kTokenLoop) {
      trace_split(arguments, DELTARULE_SPLIT_TOKEN_LOOP,
                  lane.thread() == 0 && last.notes.chunk.count > 0);
      run_token_loop(state, problem, last, lane.afresh());
    }
    const Chunk finished = last.notes.chunk;
    last.release();
    deliver(state, arguments, finished, pipeline, lane);
  }
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
