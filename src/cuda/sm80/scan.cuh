// The sequential part of the work: a block takes some value columns of one head through a sequence.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/sm80/segments.cuh"
#include "cuda/sm80/shared_strips.cuh"
#include "cuda/sm80/token_loop.cuh"
#include "cuda/sm80/whole_strips.cuh"
#include "cuda/tile/skipped_rows.cuh"

namespace deltarule::detail::sm80 {

template <typename Element, int kKeys, bool kSharedStrips = false>
__global__ __launch_bounds__(
    32 * (kSharedStrips ? kSharingWarps : most_strips(kKeys, kIsFloat<Element>) + kMoverWarps),
    kKeys == 64 && !kIsFloat<Element>
        ? 2
        : 1) void scan_chunks(const __grid_constant__ Problem problem,
                              const __grid_constant__ Workspace workspace) {
  const ScanShape& shape = workspace.scan;
  const int warps = warp_count();
  ptx::wait_for_prior_grid();
  gpu::zero_uncovered_output(problem, int64_t{blockIdx.x} * warps + warp_index(),
                             int64_t{gridDim.x} * warps);
  const auto block = static_cast<int32_t>(blockIdx.x);
  const int32_t index = block / shape.slices / problem.value_heads;
  const Sequence sequence = resolve_sequence(problem, index);
  const int head = block / shape.slices % problem.value_heads;
  const auto own_slice = [&]() -> Slice {
    const int first_column = ptx::opaque(block % shape.slices) * shape.columns();
    return {sequence.batch, sequence.first_row, ptx::opaque(head), first_column,
            min(shape.columns(), problem.value_dim - first_column)};
  };
  if (sequence.skipped) {
    gpu::report_faults(problem, thread_index() == 0 ? sequence.faults : 0);
    gpu::zero_output(problem, sequence.batch, sequence.first_row,
                     sequence.first_row + sequence.length, head,
                     block % shape.slices * warps + warp_index(), shape.slices * warps);
    return;
  }

  const auto length = static_cast<int32_t>(sequence.length);
  int32_t chunk = workspace.first_chunks != nullptr ? workspace.first_chunks[index]
                                                    : index * ceil_div(length, kChunk);
  const bool prepared = chunk != kUnprepared;

  RestingState(problem, shape).load(problem, own_slice(), sequence.read_slot);
  for (Segment segment; advance(problem, index, length, segment);) {
    for (int position = segment.begin; position < segment.end; position += kChunk, ++chunk) {
      if (prepared) {
        const int64_t record = int64_t{chunk} * problem.value_heads + head;
        const ChunkRun run = {position, segment.end,
                              workspace.records + record * shape.record_bytes()};
        int done = 0;
        if constexpr (kSharedStrips) {
          done = run_shared_strips<Element>(problem, workspace, own_slice(), run);
        } else {
          done = run_whole_strips<Element, kKeys>(problem, workspace, own_slice(), run);
        }
        __syncthreads();
        chunk += done;
        position += done * kChunk;
      }
      if (position >= segment.end) {
        break;
      }
      run_tokens(problem, shape, own_slice(), position, min(position + kChunk, segment.end));
    }
    if (segment.checkpoint_slot >= 0) {
      RestingState(problem, shape)
          .store(problem, problem.checkpoints, own_slice(), segment.checkpoint_slot);
      __syncthreads();
    }
  }
  RestingState(problem, shape)
      .store(problem, problem.final_state, own_slice(), sequence.write_slot);
}

template <typename Element>
auto* scan_kernel(const ScanShape& shape) {
  if (shape.key_groups > 1) {
    return scan_chunks<Element, kGroupKeys, true>;
  }
  if constexpr (!kIsFloat<Element>) {
    if (shape.warp_keys == 96) {
      return scan_chunks<Element, 96>;
    }
    if (shape.warp_keys == 256) {
      return scan_chunks<Element, 256>;
    }
  }
  return shape.warp_keys == 64 ? scan_chunks<Element, 64> : scan_chunks<Element, 128>;
}

template <typename Element>
Status launch_scan(const Problem& problem, const Workspace& workspace, const gpu::Queue& queue) {
  const ScanShape& shape = workspace.scan;
  const int64_t blocks = problem.sequences * problem.value_heads * shape.slices;
  const gpu::Grid grid = {.blocks = static_cast<unsigned>(blocks),
                          .threads = static_cast<unsigned>(32 * shape.warps()),
                          .shared_bytes = static_cast<size_t>(shape.shared_bytes),
                          .overlaps_prior = true};
  return gpu::launch(scan_kernel<Element>(shape), grid, queue, problem, workspace);
}

}  // namespace deltarule::detail::sm80
