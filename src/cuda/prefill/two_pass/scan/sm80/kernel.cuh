// The sequential part of the work: a block takes some value columns of one head through a piece.
#pragma once

#include "cuda/prefill/two_pass/scan/sm80/parked.cuh"
#include "cuda/prefill/two_pass/scan/sm80/shared_strips.cuh"
#include "cuda/prefill/two_pass/scan/sm80/slabs/run.cuh"
#include "cuda/prefill/two_pass/scan/sm80/token_loop.cuh"
#include "cuda/prefill/two_pass/scan/sm80/whole_strips.cuh"
#include "cuda/prefill/two_pass/segments.cuh"
#include "cuda/runtime/launch.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

// A block's way through its piece.
struct Walk {
  ScanTask task;
  Segment segment;
  int32_t piece_begin;
  int32_t piece_end;
  int32_t chunk;
  int32_t position;
  int32_t end;  // of the piece's part of the segment
};

// Takes the resting state through a piece. `run_chunks` is one of the run_* functions, which differ
// in how the warps share the state. Returns the task again, which spares the caller its registers.
template <auto run_chunks>
__device__ __forceinline__ ScanTask run_piece(const Problem& problem, const Workspace& workspace,
                                              const ScanTask& given, const Piece& piece) {
  const ScanShape& shape = workspace.scan;
  Walk walk = {given, {}, piece.begin, piece.end, given.first_chunk(workspace), 0, 0};
  auto& [task, segment, piece_begin, piece_end, chunk, position, end] = walk;
  while (advance(problem, task.index, task.length(), segment)) {
    position = segment.chunk_from(piece_begin);
    end = segment.chunk_from(piece_end);
    chunk += ceil_div(position - segment.begin, kChunk);
    if (position == end) {
      continue;
    }
    for (; position < end; position += kChunk, ++chunk) {
      const int64_t record = int64_t{chunk} * problem.value_heads + task.head;
      const ChunkRun run = {position, end, chunk,
                            workspace.records + record * shape.record_bytes()};
      const Parked parked(walk);  // or the products lack the registers to load their operands ahead
      const int done = run_chunks(problem, workspace, task.slice(problem, shape), run);
      __syncthreads();  // the state is at rest
      walk = parked.take();
      chunk += done;
      position += done * kChunk;
      if (position >= end) {
        break;
      }
      run_tokens(problem, shape, task.slice(problem, shape), position, min(position + kChunk, end));
    }
    if (segment.checkpoint_slot >= 0 && end == segment.end && !shape.summarises) {
      RestingState(problem, shape)
          .store(problem, problem.checkpoints, task.slice(problem, shape), segment.checkpoint_slot);
      __syncthreads();  // the checkpoint has left shared memory
    }
  }
  return task;
}

template <auto run_chunks, int kMostWarps, int kLeastBlocks = 1>
__global__ __launch_bounds__(32 * kMostWarps, kLeastBlocks) void scan_chunks(
    const __grid_constant__ Problem problem, const __grid_constant__ Workspace workspace) {
  const ScanShape& shape = workspace.scan;
  ptx::wait_for_prior_grid();
  const int32_t index = piece_of_block(workspace);
  const Piece piece = workspace.pieces.at(index);
  if (piece.sequence < 0) {
    return;
  }
  ScanTask task = task_of_block(problem, workspace, piece.sequence);
  if (task.sequence.skipped) {
    return;
  }
  if (piece.later > 0) {
    task.sequence.write_slot = -1;
  }
  RestingState(problem, shape)
      .load(problem, piece.is_whole() ? problem.initial_state : workspace.pieces.starts,
            task.slice(problem, shape), piece.is_whole() ? task.sequence.read_slot : index);
  task = run_piece<run_chunks>(problem, workspace, task, piece);
  RestingState(problem, shape)
      .store(problem, problem.final_state, task.slice(problem, shape), task.sequence.write_slot);
}

template <auto run_chunks, int kMostWarps, int kLeastBlocks>
__global__ __launch_bounds__(32 * kMostWarps, kLeastBlocks) void summarise_chunks(
    const __grid_constant__ Problem problem, const __grid_constant__ Workspace workspace) {
  const ScanShape& shape = workspace.scan;
  ptx::wait_for_prior_grid();
  const int32_t index = piece_of_block(workspace);
  const Piece piece = workspace.pieces.at(index);
  if (piece.later == 0) {
    return;
  }
  ScanTask task = task_of_block(problem, workspace, piece.sequence);
  if (task.sequence.skipped) {
    return;
  }
  task.sequence.write_slot = index;
  RestingState(problem, shape).start_summary(problem, task.slice(problem, shape));
  task = run_piece<run_chunks>(problem, workspace, task, piece);
  Slice slice = task.slice(problem, shape);
  slice.columns = shape.columns();
  RestingState(problem, shape)
      .store(problem, workspace.pieces.summaries, slice, task.sequence.write_slot);
}

template <typename Element, int kKeys>
auto* whole_strips_kernel(const ScanShape& shape) {
  constexpr int kWarps = most_strips(kKeys, kIsFloat<Element>) + kProducerWarps;
  constexpr int kBlocks = kKeys == 64 && !kIsFloat<Element> ? 2 : 1;
  if constexpr (!kIsFloat<Element> && kKeys <= kMostCutKeys) {
    if (shape.summarises) {
      return summarise_chunks<run_whole_strips<Element, kKeys, false>, kWarps, kBlocks>;
    }
  }
  return scan_chunks<run_whole_strips<Element, kKeys, true>, kWarps, kBlocks>;
}

template <typename Element>
auto* scan_kernel(const ScanShape& shape) {
  if (shape.slabs) {
    return shape.strips == 1 ? scan_chunks<run_slabs<Element, 1>, kMostSlabs + 2>
                             : scan_chunks<run_slabs<Element, 2>, kMostSlabs + 4>;
  }
  if (shape.key_groups > 1) {
    return scan_chunks<run_shared_strips<Element>, kSharingWarps>;
  }
  if constexpr (!kIsFloat<Element>) {
    if (shape.warp_keys == 96) {
      return whole_strips_kernel<Element, 96>(shape);
    }
    if (shape.warp_keys == 256) {
      return whole_strips_kernel<Element, 256>(shape);
    }
  }
  return shape.warp_keys == 64 ? whole_strips_kernel<Element, 64>(shape)
                               : whole_strips_kernel<Element, 128>(shape);
}

template <typename Element>
Status launch_scan(const Problem& problem, const Workspace& workspace, const Queue& queue) {
  return gpu::launch(scan_kernel<Element>(workspace.scan), scan_grid(problem, workspace), queue,
                     problem, workspace);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
