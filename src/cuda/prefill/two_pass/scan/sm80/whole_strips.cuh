// A run of chunks where each warp holds all the keys of its strip. Such warps need nothing of one
// another: they meet the producers once a chunk, to take a full stage and hand back the last.
#pragma once

#include "cuda/prefill/two_pass/scan/chunk_steps.cuh"
#include "cuda/prefill/two_pass/scan/sm80/producer.cuh"
#include "cuda/prefill/two_pass/scan/sm80/strip.cuh"
#include "cuda/ptx/barrier.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

// The two roles meet at these points of a run. Every thread takes part in every barrier, so the
// block is always between the same two.
//
//     state warps                             producers
//     take the strips
//     ------------------ sync_state_taken -------------------
//                                             fill every stage
//     ------------------ sync_chunk_done --------------------  for each c, and after the last
//     run chunk c                             store chunk c - 1, and refill its stage
//     ------------------ sync_stages_idle -------------------
//     put the strips back
//
// The stages lie over the resting state. With two or more, chunk c has arrived by the time that the
// producers meet sync_chunk_done. A lone stage can only be refilled after that, so the state warps
// then wait for sync_lone_stage_filled too. At sync_chunk_done they also tell the producers if the
// chunk needs the token loop. Under a state limit they vote on that in the middle of the chunk.
__device__ __forceinline__ void sync_state_taken() { ptx::sync_roles(); }
__device__ __forceinline__ bool sync_chunk_done(bool gave_up = false) {
  return ptx::sync_roles_any(gave_up);
}
__device__ __forceinline__ void sync_stages_idle() { ptx::sync_roles(); }
__device__ __forceinline__ void sync_lone_stage_filled(const ScanShape& shape) {
  if (shape.stages == 1) {
    ptx::sync_roles();
  }
}
__device__ __forceinline__ bool sync_limit_vote(bool may_act = false) {
  return ptx::sync_roles_any(may_act);
}

__device__ __forceinline__ int next_stage(const ScanShape& shape, int index) {
  return index + 1 == shape.stages ? 0 : index + 1;
}

// Waits for the copies of `chunk`, which are the oldest, and makes planes of fp32 operands.
template <int kKeys, typename Element, bool kStreams>
__device__ __forceinline__ void await_chunk(const Producer<Element, kStreams>& producer,
                                            const Workspace& workspace, int chunk) {
  const ScanShape& shape = workspace.scan;
  static_assert(kMaxStages <= 4);
  ptx::wait_for_oldest_stage(shape.stages);
  if constexpr (kIsFloat<Element>) {
    __syncwarp();  // all of this band has arrived, with its scales
#pragma unroll 1
    for (int operand = kQueries; operand <= workspace.last_operand(); ++operand) {
      producer.template split<kKeys>(Stage<Element>(shape, chunk % shape.stages, kKeys), operand);
    }
  }
}

template <int kKeys, bool kOutputs, typename Element, bool kStreams>
__device__ __forceinline__ int produce_chunks(const Problem& problem, const Workspace& workspace,
                                              const Producer<Element, kStreams>& producer,
                                              int chunks) {
  const ScanShape& shape = workspace.scan;
  sync_state_taken();

  int done = -shape.stages;  // the chunk whose stage is free; negative while they first fill
#pragma unroll 1
  for (int index = 0;; ++done, index = next_stage(shape, index)) {
    const Stage<Element> stage(shape, index, kKeys);
    if (done >= -1 && sync_chunk_done()) {
      break;
    }
    if (kOutputs && done >= 0) {
      producer.store_outputs(stage, done);
    }
    if (done + 1 == chunks) {
      done = chunks;
      break;
    }
    if (const int next = done + shape.stages; next < chunks) {
      producer.load_chunk(stage, next, kOutputs);
    }
    ptx::commit_copies();
    // With so few stages, the next copies will be awaited as soon as they are started.
    if (const int later = done + shape.stages + 1;
        kStreams && shape.stages <= 2 && later < chunks) {
      producer.prefetch_chunk(stage, later, kOutputs);
    }
    const bool votes = kOutputs && problem.state_limit > 0 && done >= -1;
    if (votes && shape.stages > 1) {
      sync_limit_vote();
    }

    // The chunk after the one that the state warps now have; with one stage, that one itself.
    if (const int due = shape.stages == 1 ? done + 1 : done + 2; due >= 0 && due < chunks) {
      await_chunk<kKeys>(producer, workspace, due);
    }
    sync_lone_stage_filled(shape);
    if (votes && shape.stages == 1) {
      sync_limit_vote();
    }
  }
  ptx::wait_copies<0>();
  sync_stages_idle();
  return done;
}

// False, with the strip unchanged, if the chunk needs the token loop.
template <bool kOutputs, typename Element, int kKeys>
__device__ __forceinline__ bool run_chunk(const Problem& problem, const Stage<Element>& stage,
                                          int first_column, Strip<Element, kKeys>& strip) {
  const ChunkRecord& record = stage.record();
  const bool grows = record.grows != 0;
  TokenSums residuals;
  TokenSums products[kOutputs ? 2 : 1];  // K S and Q S
  load_written_values<Element>(problem, stage, first_column, residuals);
  if constexpr (kOutputs) {
    strip.project({stage.erasing_keys(), stage.queries()}, 0, products);
  } else {
    strip.project({stage.erasing_keys()}, 0, products);
  }
  subtract_stored(record, products[0], residuals);                      // R = w V - erase K S
  const TokenSums updates = solve_updates<Element>(record, residuals);  // U = T R
  const bool limit_may_act =
      kOutputs && problem.state_limit > 0 &&
      sync_limit_vote(may_reach(problem.state_limit, strip.held, record, updates));
  if (grows || limit_may_act) {
    return false;
  }
  if constexpr (kOutputs) {  // O = read Q S + P U
    write_outputs<Element>(problem, stage, first_column, updates, products[1]);
  }
  const TokenSums carried = scale_columns(updates, record.carry);
  strip.update(stage.decays(), stage.writing_keys(), 0, carried);  // S = decay S + K^T (carry U)
  return true;
}

template <typename Element, int kKeys, bool kOutputs>
__device__ __forceinline__ int carry_strip(const Problem& problem, const ScanShape& shape,
                                           int chunks) {
  const int first_column = warp_index() * kStripColumns;
  Strip<Element, kKeys> strip;
  strip.take({problem, shape}, 0, first_column);
  sync_state_taken();

  int chunk = 0;
#pragma unroll 1
  for (int index = 0; chunk < chunks; ++chunk, index = next_stage(shape, index)) {
    sync_chunk_done();
    sync_lone_stage_filled(shape);
    if (!run_chunk<kOutputs>(problem, Stage<Element>(shape, index, kKeys), first_column, strip)) {
      break;
    }
  }
  sync_chunk_done(chunk < chunks);
  sync_stages_idle();
  strip.put_back({problem, shape}, 0, first_column);
  return chunk;
}

// Takes the state from its resting place and puts it back. Returns the number of chunks done: it
// stops before one that needs the token loop. A summary has neither outputs nor a state limit.
template <typename Element, int kKeys, bool kOutputs>
__device__ __forceinline__ int run_whole_strips(const Problem& problem, const Workspace& workspace,
                                                const Slice& slice, const ChunkRun& run) {
  const int band = uniform(warp_index()) - workspace.scan.strips;
  if (band < 0) {
    return carry_strip<Element, kKeys, kOutputs>(problem, workspace.scan, run.chunks());
  }
  const Producer<Element, true> streaming(problem, workspace, slice, run, band);
  const Producer<Element> general(problem, workspace, slice, run, band);
  return general.is_aligned()
             ? produce_chunks<kKeys, kOutputs>(problem, workspace, streaming, run.chunks())
             : produce_chunks<kKeys, kOutputs>(problem, workspace, general, run.chunks());
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
