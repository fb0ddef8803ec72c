// Plans a batch on the device, so that a CUDA graph can be replayed with other lengths. It chooses
// the shape of block and where to split the sequences, and lists the segments, longest first.
// Unless whole waves do as well, it then cuts that list into an equal range for each worker
// (Stream-K). It runs once, from a cold instruction cache, so its loops stay rolled.
#include "core/sequence.hpp"
#include "cuda/prefill/fused_sm90/arguments.cuh"
#include "cuda/ptx/grid.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {
namespace {

constexpr int32_t kFewestPartChunks = 2;

// A sequence in the work list. Lengths are in chunks' times, and count the moving of states too.
struct Entry {
  int64_t start;  // for one work tile of each segment
  int32_t first_segment;
  int32_t chunks;  // of each of its segments
};

// The sequences that need anything, in any order but for `list`.
struct Batch {
  Entry list[kMostOrderedSequences + 1];
  int32_t sequences[kMostOrderedSequences];
  int32_t chunks[kMostOrderedSequences];
  int32_t pieces[kMostOrderedSequences];
  int32_t count;
  int32_t longest;
  uint32_t best;         // the predicted time's high bits, then the number of the option
  int32_t first_shared;  // the entries before it are so long that each tile gets a worker to itself
};

struct Choice {
  int32_t limit;  // the most chunks in one segment
  int32_t halves;
  bool in_waves;  // the segments are so even that equal numbers of them beat Stream-K
};

// Thread p prices cutting the longest sequence into p + 1 pieces, for each shape of block.
__device__ Choice choose(Batch& batch, const CostModel& model) {
  constexpr uint32_t kOptions = 4 * kMostPieces;
  const int pieces = static_cast<int>(threadIdx.x) + 1;
  if (pieces <= max(1, min(kMostPieces, model.boundary_capacity))) {
    Cut cut{.limit = ceil_div(batch.longest, pieces)};
#pragma unroll 1
    for (int index = 0; index < batch.count; ++index) {
      cut.add(batch.chunks[index]);
    }
#pragma unroll
    for (int halves = 1; halves <= 2; ++halves) {
      const uint32_t time = __float_as_uint(predicted_us(model, halves, cut)) / kOptions * kOptions;
      const bool in_waves = prefers_waves(model.outputs[halves - 1], cut, model.blocks);
      atomicMin(&batch.best, time + 4 * threadIdx.x + 2 * (halves - 1) + (in_waves ? 1 : 0));
    }
  }
  __syncthreads();
  const auto option = static_cast<int>(batch.best % kOptions);
  return {ceil_div(batch.longest, option / 4 + 1), option / 2 % 2 + 1, option % 2 == 1};
}

// What the sequences before one in the list add up to.
struct Totals {
  int64_t length = 0;
  int32_t sequences = 0;
  int32_t segments = 0;
  int32_t summaries = 0;
  int32_t splits = 0;

  __device__ void add(int32_t chunks, int32_t pieces, int32_t overhead) {
    length += int64_t{pieces} * (chunks + overhead);
    ++sequences;
    segments += pieces;
    summaries += pieces - 1;
    splits += pieces > 1 ? 1 : 0;
  }
};

// `batch.chunks` are now those of one segment.
__device__ void list_segments(Batch& batch, const Choice& choice, int32_t overhead,
                              const Schedule& schedule) {
  const int own = batch.sequences[threadIdx.x];
  const int chunks = batch.chunks[threadIdx.x];
  const int pieces = batch.pieces[threadIdx.x];
  Totals before;
#pragma unroll 1
  for (int other = 0; other < batch.count; ++other) {
    const int longer = batch.chunks[other] - chunks;
    if (longer > 0 || (longer == 0 && batch.sequences[other] < own)) {
      before.add(batch.chunks[other], batch.pieces[other], overhead);
    }
  }
  batch.list[before.sequences] = {before.length, before.segments, chunks};

  const int first_boundary = before.summaries + before.splits;
#pragma unroll 1
  for (int piece = 0; piece < pieces; ++piece) {
    const Segment segment{own, piece * chunks * kChunk, (piece + 1) * chunks * kChunk,
                          pieces > 1 ? first_boundary + piece : -1};
    schedule.segments[before.segments + piece] = segment;
    if (piece + 1 < pieces) {
      schedule.summaries[before.summaries + piece] = segment;
    }
  }
  if (pieces > 1) {
    schedule.splits[before.splits] = {own, first_boundary, pieces};
    schedule.doubts[own] = 0;
  }
  if (before.sequences == batch.count - 1) {
    Totals all = before;
    all.add(chunks, pieces, overhead);
    batch.list[batch.count] = {all.length, all.segments, 0};
    *schedule.counts = {
        choice.halves, choice.in_waves ? 0 : 1, all.segments, all.summaries, all.splits, 0, 0};
  }
}

// The list as the workers see it. A work tile is the items of one segment that a worker's blocks
// run side by side.
struct WorkList {
  const Entry* entries;
  int32_t count;
  int32_t tiles;  // of each segment
  int32_t workers;
  int32_t overhead;
  bool may_cut_items;

  [[nodiscard]] __device__ int32_t tiles_before(int entry) const {
    return entries[entry].first_segment * tiles;
  }
  [[nodiscard]] __device__ int64_t length_from(int entry) const {
    return (entries[count].start - entries[entry].start) * tiles;
  }
  // Whether the ranges from this entry on are as long as its tiles, so that none is cut twice.
  [[nodiscard]] __device__ bool can_start_at(int entry) const {
    const int32_t free_workers = workers - tiles_before(entry);
    return free_workers > 0 &&
           int64_t{entries[entry].chunks + overhead} * free_workers <= length_from(entry);
  }

  [[nodiscard]] __device__ RangeStart start_of(int32_t worker, int first_shared) const {
    const int32_t single_tiles = tiles_before(first_shared);
    if (worker == workers || worker <= single_tiles || first_shared == count) {
      return {worker == workers ? tiles_before(count) : min(worker, single_tiles), 0};
    }
    const int64_t place = entries[first_shared].start * tiles + length_from(first_shared) *
                                                                    (worker - single_tiles) /
                                                                    (workers - single_tiles);
    int entry = first_shared;
#pragma unroll 1
    for (int step = kMostOrderedSequences / 2; step > 0; step /= 2) {
      entry += entry + step < count && entries[entry + step].start * tiles <= place ? step : 0;
    }
    const int32_t chunks = entries[entry].chunks;
    const int64_t within = place - entries[entry].start * tiles;
    const auto tile = static_cast<int32_t>(tiles_before(entry) + within / (chunks + overhead));
    const auto chunk = static_cast<int32_t>(within % (chunks + overhead)) - overhead / 2;
    if (may_cut_items && chunk >= kFewestPartChunks && chunks - chunk >= kFewestPartChunks) {
      return {tile, chunk};
    }
    return {2 * chunk < chunks ? tile : tile + 1, 0};
  }
};

__device__ void cut_ranges(Batch& batch, const WorkList& list, const Schedule& schedule) {
  const auto thread = static_cast<int>(threadIdx.x);
  if (thread < list.count && list.can_start_at(thread)) {
    atomicMin(&batch.first_shared, thread);
  }
  __syncthreads();
#pragma unroll 1
  for (int worker = thread; worker <= list.workers; worker += static_cast<int>(blockDim.x)) {
    schedule.ranges[worker] = list.start_of(worker, batch.first_shared);
  }
}

__device__ void gather_sequences(Batch& batch, const Problem& problem) {
  if (threadIdx.x >= problem.sequences) {
    return;
  }
  const Sequence sequence = resolve_sequence(problem, threadIdx.x);
  if (!sequence.skipped) {
    const int index = atomicAdd(&batch.count, 1);
    batch.sequences[index] = static_cast<int32_t>(threadIdx.x);
    batch.chunks[index] = ceil_div(static_cast<int32_t>(sequence.length), kChunk);
    atomicMax(&batch.longest, batch.chunks[index]);
  }
}

__device__ void write_schedule(Batch& batch, const Problem& problem, const Schedule& schedule,
                               const CostModel& model) {
  gather_sequences(batch, problem);
  __syncthreads();
  const Choice choice = choose(batch, model);
  const bool has_sequence = static_cast<int>(threadIdx.x) < batch.count;
  if (has_sequence) {
    const int32_t chunks = batch.chunks[threadIdx.x];
    const int32_t pieces = max(1, ceil_div(chunks, choice.limit));
    batch.pieces[threadIdx.x] = pieces;
    batch.chunks[threadIdx.x] = ceil_div(chunks, pieces);
  }
  if (threadIdx.x == 0) {
    batch.first_shared = batch.count;
    *schedule.counts = {choice.halves, 0, 0, 0, 0, 0, 0};  // stands if no sequence needs anything
  }
  __syncthreads();
  const PassCost& pass = model.outputs[choice.halves - 1];
  const int32_t overhead = __float2int_rn(pass.item_us / pass.chunk_us);
  if (has_sequence) {
    list_segments(batch, choice, overhead, schedule);
  }
  if (choice.in_waves || batch.count == 0) {
    return;
  }
#pragma unroll 1
  for (unsigned partial = threadIdx.x; partial < kBlockPartials * model.blocks;
       partial += blockDim.x) {
    schedule.partials[partial].ready = 0;
  }
  __syncthreads();
  cut_ranges(batch,
             {.entries = batch.list,
              .count = batch.count,
              .tiles = pass.items_per_segment / pass.worker_blocks,
              .workers = model.blocks / pass.worker_blocks,
              .overhead = overhead,
              .may_cut_items = may_cut_between_chunks(problem)},
             schedule);
}

// A layer's convolution lets this start only once all earlier work is complete, so the two overlap.
__global__ void __launch_bounds__(kMostOrderedSequences, 1)
    schedule_batch(const __grid_constant__ Problem problem, const Schedule schedule,
                   const __grid_constant__ CostModel model, bool follows_convolution) {
  __shared__ Batch batch;
  if (threadIdx.x == 0) {
    batch.count = 0;
    batch.longest = 1;
    batch.best = UINT32_MAX;
  }
  __syncthreads();
  if (!follows_convolution) {
    ptx::wait_for_prior_grid();
  }
  ptx::allow_next_grid();
  write_schedule(batch, problem, schedule, model);
  ptx::wait_for_prior_grid();  // so that this kernel's end implies that one's
}

}  // namespace

Status launch_schedule_batch(const Arguments& arguments, const CostModel& model,
                             const Queue& queue) {
  const auto threads = static_cast<unsigned>(
      ceil_div<int64_t>(arguments.problem.sequences, kMostPieces) * kMostPieces);
  return gpu::launch(
      schedule_batch, {.blocks = dim3(1), .threads = threads, .overlaps_prior = true}, queue,
      arguments.problem, arguments.schedule, model, arguments.layer.filters != nullptr);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
