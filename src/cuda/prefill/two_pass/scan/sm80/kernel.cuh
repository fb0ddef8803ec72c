// The sequential part of the work: a block takes some value columns of one head through a sequence.
#pragma once

#include "cuda/prefill/two_pass/scan/sm80/shared_strips.cuh"
#include "cuda/prefill/two_pass/scan/sm80/slabs/run.cuh"
#include "cuda/prefill/two_pass/scan/sm80/token_loop.cuh"
#include "cuda/prefill/two_pass/scan/sm80/whole_strips.cuh"
#include "cuda/prefill/two_pass/segments.cuh"
#include "cuda/runtime/launch.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm80 {

// `run_chunks` is one of the run_* functions, which differ in how the warps share the state.
template <auto run_chunks, int kMostWarps, int kLeastBlocks = 1>
__global__ __launch_bounds__(32 * kMostWarps, kLeastBlocks) void scan_chunks(
    const __grid_constant__ Problem problem, const __grid_constant__ Workspace workspace) {
  const ScanShape& shape = workspace.scan;
  ptx::wait_for_prior_grid();
  const ScanTask task = task_of_block(problem, shape);
  const Sequence& sequence = task.sequence;
  if (sequence.skipped) {
    return;
  }
  const auto own_slice = [&] { return task.slice(problem, shape); };
  int32_t chunk = task.first_chunk(workspace);

  RestingState(problem, shape).load(problem, own_slice(), sequence.read_slot);
  for (Segment segment; advance(problem, task.index, task.length(), segment);) {
    for (int position = segment.begin; position < segment.end; position += kChunk, ++chunk) {
      const int64_t record = int64_t{chunk} * problem.value_heads + task.head;
      const ChunkRun run = {position, segment.end, chunk,
                            workspace.records + record * shape.record_bytes()};
      const int done = run_chunks(problem, workspace, own_slice(), run);
      __syncthreads();  // the state is at rest
      chunk += done;
      position += done * kChunk;
      if (position >= segment.end) {
        break;
      }
      run_tokens(problem, shape, own_slice(), position, min(position + kChunk, segment.end));
    }
    if (segment.checkpoint_slot >= 0) {
      RestingState(problem, shape)
          .store(problem, problem.checkpoints, own_slice(), segment.checkpoint_slot);
      __syncthreads();  // the checkpoint has left shared memory
    }
  }
  RestingState(problem, shape)
      .store(problem, problem.final_state, own_slice(), sequence.write_slot);
}

template <typename Element, int kKeys>
auto* whole_strips_kernel() {
  constexpr int kWarps = most_strips(kKeys, kIsFloat<Element>) + kProducerWarps;
  constexpr int kBlocks = kKeys == 64 && !kIsFloat<Element> ? 2 : 1;
  return scan_chunks<run_whole_strips<Element, kKeys>, kWarps, kBlocks>;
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
      return whole_strips_kernel<Element, 96>();
    }
    if (shape.warp_keys == 256) {
      return whole_strips_kernel<Element, 256>();
    }
  }
  return shape.warp_keys == 64 ? whole_strips_kernel<Element, 64>()
                               : whole_strips_kernel<Element, 128>();
}

template <typename Element>
Status launch_scan(const Problem& problem, const Workspace& workspace, const Queue& queue) {
  const ScanShape& shape = workspace.scan;
  return gpu::launch(scan_kernel<Element>(shape), scan_grid(problem, shape), queue, problem,
                     workspace);
}

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm80
