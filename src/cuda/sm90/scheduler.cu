// Plans a batch on the device, so that a CUDA graph can be replayed with other lengths: chooses
// where to split the sequences, and lists the segments longest first.
#include "core/sequence.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/arguments.cuh"

namespace deltarule::detail::sm90 {
namespace {

struct Batch {
  int32_t chunks[kMostOrderedSequences];
  int32_t pieces[kMostOrderedSequences];
  int32_t longest;
  uint32_t best;  // the predicted time's high bits, then the longest sequence's pieces less one
};

// Thread p prices cutting the longest sequence into p + 1 pieces. Returns the most chunks in one.
__device__ int32_t choose_limit(Batch& batch, int sequences, const CostModel& model) {
  const int pieces = static_cast<int>(threadIdx.x) + 1;
  if (pieces <= min(kMostPieces, model.boundary_capacity)) {
    Cut cut{.limit = ceil_div(batch.longest, pieces)};
    for (int sequence = 0; sequence < sequences; ++sequence) {
      cut.add(batch.chunks[sequence]);
    }
    atomicMin(&batch.best,
              __float_as_uint(predicted_us(model, cut)) / kMostPieces * kMostPieces + threadIdx.x);
  }
  __syncthreads();
  const int best = model.boundary_capacity > 0 ? static_cast<int>(batch.best % kMostPieces) : 0;
  return ceil_div(batch.longest, best + 1);
}

__device__ void list_segments(const Batch& batch, int sequences, const Schedule& schedule) {
  const int own = static_cast<int>(threadIdx.x);
  Sm90Counts before = {};
  int rank = 0;
  for (int other = 0; other < sequences; ++other) {
    const int longer = batch.chunks[other] - batch.chunks[own];
    if (longer > 0 || (longer == 0 && other < own)) {
      before.segments += batch.pieces[other];
      ++rank;
      before.splits += batch.pieces[other] > 1 ? 1 : 0;
    }
  }
  before.summaries = before.segments - rank;

  // Split sequences are the longest, so their segments come first and number the boundaries.
  const int pieces = batch.pieces[own];
  const int tokens = ceil_div(batch.chunks[own], pieces) * kChunk;
  for (int piece = 0; piece < pieces; ++piece) {
    const int place = before.segments + piece;
    const Sm90Segment segment{own, piece * tokens, (piece + 1) * tokens, pieces > 1 ? place : -1};
    schedule.segments[place] = segment;
    if (piece + 1 < pieces) {
      schedule.summaries[before.summaries + piece] = segment;
    }
  }
  if (pieces > 1) {
    schedule.splits[before.splits] = {own, before.segments, pieces};
  }
  if (rank == sequences - 1) {
    *schedule.counts = {before.segments + pieces, before.summaries + pieces - 1,
                        before.splits + (pieces > 1 ? 1 : 0)};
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
    batch.chunks[threadIdx.x] = chunks;
    atomicMax(&batch.longest, chunks);
  }
  __syncthreads();
  const int32_t limit = choose_limit(batch, sequences, model);
  if (has_sequence) {
    batch.pieces[threadIdx.x] = max(1, ceil_div(chunks, limit));
  }
  __syncthreads();
  if (has_sequence) {
    list_segments(batch, sequences, schedule);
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
