// The state role: runs the block's chunks in order, and moves states in and out between items.
#pragma once

#include "cuda/sm90/state_step.cuh"
#include "cuda/sm90/token_loop.cuh"

namespace deltarule::detail::sm90 {

// The hot loop. It stops, without releasing it, on a chunk whose state is saved (true) or that
// needs the token loop (false). With nothing else in it, the state stays in wgmma's registers.
template <typename Shape>
__device__ __forceinline__ bool run_chunks(State& state, Pipeline<Shape>& pipeline,
                                           uint32_t& number, const Lane& lane) {
  for (;; ++number) {
    const Stage<Shape> stage = pipeline.stage(number);
    stage.notes.prepared.wait(stage.phase);
    const Chunk chunk = stage.notes.chunk;
    if (chunk.has(Chunk::kTokenLoop) ||
        !(chunk.has(Chunk::kSilent) ? run_chunk<false>(state, chunk, stage, lane)
                                    : run_chunk<true>(state, chunk, stage, lane))) {
      return false;
    }
    if (chunk.has(Chunk::kSaves)) {
      return true;
    }
    stage.release(lane);
  }
}

template <typename Shape>
__device__ __forceinline__ void run_states(const Arguments& arguments, Pipeline<Shape>& pipeline,
                                           const Lane& lane) {
  constexpr int kWarps = 4 * Shape::kStateGroups;
  const Problem& problem = arguments.problem;
  const int warp = 4 * lane.group + lane.warp;
  if (arguments.pass == Pass::kOutputs) {
    gpu::zero_uncovered_output(problem, blockIdx.x * kWarps + warp, gridDim.x * kWarps);
  }
  State state;
  for (uint32_t number = 0;; ++number) {
    const Stage<Shape> first = pipeline.stage(number);
    const Chunk& chunk = first.notes.chunk;
    first.notes.loaded.wait(first.phase);
    if (chunk.has(Chunk::kNoMore)) {
      return;
    }
    if (chunk.has(Chunk::kFirst)) {
      if (chunk.skipped_rows > 0 && chunk.column == 0) {
        gpu::zero_output(problem, chunk.batch, chunk.row, chunk.row + chunk.skipped_rows,
                         chunk.head, warp, kWarps);
      }
      start_state(state, arguments, chunk, lane.afresh());
    }

    const bool chunked = run_chunks(state, pipeline, number, lane);
    const Stage<Shape> last = pipeline.stage(number);
    if (!chunked) {
      run_token_loop(state, problem, last, lane.afresh());
    }
    const Chunk finished = last.notes.chunk;
    last.release(lane);
    save_state(state, arguments, finished, lane.afresh());
  }
}

}  // namespace deltarule::detail::sm90
