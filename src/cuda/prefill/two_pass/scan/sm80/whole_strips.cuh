// A run of chunks where each warp holds all the keys of its strip. Such warps need nothing of one
// another: they meet the producers once a chunk, to take a full stage and hand back the last.
#pragma once

#include "cuda/prefill/two_pass/scan/chunk_steps.cuh"
#include "cuda/prefill/two_pass/scan/sm80/producer.cuh"
#include "cuda/prefill/two_pass/scan/sm80/strip.cuh"
#include "cuda/ptx/barrier.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

inline constexpr int kLimitBarrier = 1;
inline constexpr int kProducerBarrier = 2;

__device__ __forceinline__ void hand_over() { ptx::sync_roles(); }

// By the producers, of a stage that has been handed back. None refills it before all have looked.
__device__ __forceinline__ bool was_given_up(const ChunkRecord& record) {
  return ptx::sync_threads_any(kProducerBarrier, 32 * kProducerWarps, record.grows != 0);
}

template <typename Element, int kKeys>
__device__ __forceinline__ int produce_chunks(const Problem& problem, const Workspace& workspace,
                                              const Slice& slice, const ChunkRun& run) {
  const ScanShape& shape = workspace.scan;
  const Producer<Element> producer(problem, workspace, slice, run, warp_index() - shape.strips);
  const int chunks = run.chunks();
  hand_over();

  int done = -shape.stages;  // the chunk whose stage is free
#pragma unroll 1
  for (int index = 0;; ++done, index = index + 1 == shape.stages ? 0 : index + 1) {
    const Stage<Element> stage(shape, index, kKeys);
    if (done >= -1) {
      hand_over();
    }
    if (done >= 0) {
      if (was_given_up(stage.record())) {
        break;
      }
      producer.store_outputs(stage, done);
    }
    if (done + 1 == chunks) {
      done = chunks;
      break;
    }
    if (const int next = done + shape.stages; next < chunks) {
      producer.load_erasing_keys(stage, next);
      producer.load_queries(stage, next);
      producer.load_writing_keys(stage, next);
      producer.load_record_and_values(stage, next);
    }
    ptx::commit_copies();

    // The chunk after the one that the state warps now have; with one stage, that one itself.
    const int due = shape.stages == 1 ? done + 1 : done + 2;
    if (due >= 0 && due < chunks) {
      static_assert(kMaxStages <= 4);
      ptx::wait_for_oldest_stage(shape.stages);
      if constexpr (kIsFloat<Element>) {
        ptx::sync_threads(kProducerBarrier, 32 * kProducerWarps);
#pragma unroll 1
        for (int operand = kQueries; operand <= producer.last_operand(); ++operand) {
          producer.template split<kKeys>(Stage<Element>(shape, due % shape.stages, kKeys), operand);
        }
      }
    }
    if (shape.stages == 1) {
      hand_over();
    }
  }
  ptx::wait_copies<0>();
  hand_over();
  return done;
}

// False, with the strip unchanged, if the chunk needs the token loop.
template <typename Element, int kKeys>
__device__ __forceinline__ bool take_chunk(const Problem& problem, const ScanShape& shape,
                                           const Stage<Element>& stage, int first_column,
                                           Strip<Element, kKeys>& strip) {
  const ChunkRecord& record = stage.record();
  const bool grows = record.grows != 0;
  TokenTiles values;
  TokenTiles products[2];
  TokenTiles updates = {};
  load_written_values<Element>(problem, stage, first_column, values);
  strip.project({stage.key_tile(stage.layout.erasing_keys), stage.key_tile(stage.layout.queries)},
                0, products);
  subtract_stored(record, products[0], values);
  multiply_triangle<kIsFloat<Element>>(record.solve, values, updates);
  if (grows) {
    return false;
  }
  if (problem.state_limit > 0 &&
      ptx::sync_threads_any(kLimitBarrier, 32 * shape.strips,
                            may_reach(problem.state_limit, strip.tiles, record, updates))) {
    if (thread_index() == 0) {
      stage.record().grows = 1;  // tells the producers
    }
    return false;
  }
  write_outputs<Element>(stage, first_column, updates, products[1]);
  scale_tokens(updates, record.carry, updates);
  strip.update(stage.decays(), stage.key_tile(stage.layout.writing_keys), 0, updates);
  return true;
}

template <typename Element, int kKeys>
__device__ __forceinline__ int carry_strip(const Problem& problem, const ScanShape& shape,
                                           int chunks) {
  const int first_column = warp_index() * kStripColumns;
  Strip<Element, kKeys> strip;
  strip.take({problem, shape}, 0, first_column);
  hand_over();

  int chunk = 0;
#pragma unroll 1
  for (int index = 0; chunk < chunks; ++chunk, index = index + 1 == shape.stages ? 0 : index + 1) {
    hand_over();
    if (shape.stages == 1) {
      hand_over();
    }
    if (!take_chunk(problem, shape, Stage<Element>(shape, index, kKeys), first_column, strip)) {
      break;
    }
  }
  hand_over();
  hand_over();  // the stages are idle
  strip.put_back({problem, shape}, 0, first_column);
  return chunk;
}

// Takes the state from its resting place and puts it back. Returns the number of chunks done: it
// stops before one that needs the token loop.
template <typename Element, int kKeys>
__device__ __forceinline__ int run_whole_strips(const Problem& problem, const Workspace& workspace,
                                                const Slice& slice, const ChunkRun& run) {
  return warp_index() < workspace.scan.strips
             ? carry_strip<Element, kKeys>(problem, workspace.scan, run.chunks())
             : produce_chunks<Element, kKeys>(problem, workspace, slice, run);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
