// Plans a batch on the device, so that a CUDA graph can be replayed with other lengths: chooses
// the shape of block and where to split the sequences, and lists the segments longest first.
#include "core/sequence.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/arguments.cuh"

namespace deltarule::detail::sm90 {
namespace {

constexpr int32_t kIdle = -1;  // the chunks of a sequence that needs nothing, and so sorts last

struct Batch {
  int32_t chunks[kMostOrderedSequences];
  int32_t pieces[kMostOrderedSequences];
  int32_t longest;
  uint32_t best;  // the predicted time's high bits, then the number of the option
};

struct Choice {
  int32_t limit;  // the most chunks in one segment
  int32_t groups;
};

// Thread p prices cutting the longest sequence into p + 1 pieces, for each shape of block.
__device__ Choice choose(Batch& batch, int sequences, const CostModel& model) {
  constexpr uint32_t kOptions = 2 * kMostPieces;
  const int pieces = static_cast<int>(threadIdx.x) + 1;
  if (pieces <= max(1, min(kMostPieces, model.boundary_capacity))) {
    Cut cut{.limit = ceil_div(batch.longest, pieces)};
    for (int sequence = 0; sequence < sequences; ++sequence) {
      cut.add(batch.chunks[sequence], batch.chunks[sequence] == kIdle ? 0 : 1);
    }
#pragma unroll
    for (int groups = 1; groups <= 2; ++groups) {
      const uint32_t time = __float_as_uint(predicted_us(model, groups, cut)) / kOptions * kOptions;
      atomicMin(&batch.best, time + 2 * threadIdx.x + groups - 1);
    }
  }
  __syncthreads();
  const auto option = static_cast<int>(batch.best % kOptions);
  return {ceil_div(batch.longest, option / 2 + 1), option % 2 + 1};
}

__device__ void list_segments(const Batch& batch, int sequences, int groups,
                              const Schedule& schedule) {
  const int own = static_cast<int>(threadIdx.x);
  int segments = 0;  // these four count what comes before this sequence
  int summaries = 0;
  int splits = 0;
  int rank = 0;
  for (int other = 0; other < sequences; ++other) {
    const int longer = batch.chunks[other] - batch.chunks[own];
    if (longer > 0 || (longer == 0 && other < own)) {
      segments += batch.pieces[other];
      summaries += max(batch.pieces[other] - 1, 0);
      splits += batch.pieces[other] > 1 ? 1 : 0;
      ++rank;
    }
  }

  // Split sequences are the longest, so their segments come first and number the boundaries.
  const int pieces = batch.pieces[own];
  const int tokens = ceil_div(batch.chunks[own], max(pieces, 1)) * kChunk;
  for (int piece = 0; piece < pieces; ++piece) {
    const int place = segments + piece;
    const Sm90Segment segment{own, piece * tokens, (piece + 1) * tokens, pieces > 1 ? place : -1};
    schedule.segments[place] = segment;
    if (piece + 1 < pieces) {
      schedule.summaries[summaries + piece] = segment;
    }
  }
  if (pieces > 1) {
    schedule.splits[splits] = {own, segments, pieces};
  }
  if (rank == sequences - 1) {
    *schedule.counts = {{groups == 1 ? segments + pieces : 0, groups == 2 ? segments + pieces : 0},
                        summaries + max(pieces - 1, 0),
                        splits + (pieces > 1 ? 1 : 0)};
  }
}

__global__ void __launch_bounds__(kMostOrderedSequences)
    schedule_kernel(const __grid_constant__ Problem problem, const Schedule schedule,
                    const CostModel model) {
  __shared__ Batch batch;
  const auto sequences = static_cast<int>(problem.sequences);
  const bool has_sequence = static_cast<int>(threadIdx.x) < sequences;
  if (threadIdx.x == 0) {
    batch.longest = 1;
    batch.best = UINT32_MAX;
  }
  __syncthreads();
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();

  int32_t chunks = 0;
  if (has_sequence) {
    const Sequence sequence = resolve_sequence(problem, threadIdx.x);
    chunks = sequence.skipped ? 0 : ceil_div(static_cast<int32_t>(sequence.length), kChunk);
    if (sequence.skipped && sequence.length == 0 && sequence.faults == 0) {
      chunks = kIdle;
    }
    batch.chunks[threadIdx.x] = chunks;
    atomicMax(&batch.longest, chunks);
  }
  __syncthreads();
  const Choice choice = choose(batch, sequences, model);
  if (has_sequence) {
    batch.pieces[threadIdx.x] = chunks == kIdle ? 0 : max(1, ceil_div(chunks, choice.limit));
  }
  __syncthreads();
  if (has_sequence) {
    list_segments(batch, sequences, choice.groups, schedule);
  }
}

}  // namespace

Status launch_scheduler(const Arguments& arguments, const CostModel& model,
                        const gpu::Queue& queue) {
  const auto threads = static_cast<unsigned>(
      ceil_div<int64_t>(arguments.problem.sequences, kMostPieces) * kMostPieces);
  return gpu::launch(schedule_kernel,
                     {.blocks = dim3(1), .threads = threads, .overlaps_prior = true}, queue,
                     arguments.problem, arguments.schedule, model);
}

}  // namespace deltarule::detail::sm90
