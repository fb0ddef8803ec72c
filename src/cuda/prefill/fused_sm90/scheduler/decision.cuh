// One block plans a batch, with a thread for each sequence. It chooses the shape of block and where
// to split the sequences, and lists the segments. Unless whole waves do as well, it then cuts that
// list into a range for each worker (Stream-K). Nothing here touches global memory.
//
// The call waits for this, and a lone warp takes about 5 ns for each instruction.
#pragma once

#include "cuda/tile/lanes.cuh"
#include "plan/prefill_fused.hpp"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

// Of one shape of block. A work tile is the items of one segment that a worker's blocks run side by
// side.
struct Workers {
  int32_t count = 0;
  int32_t tiles = 0;     // of each segment
  int32_t overhead = 0;  // the time to move an item's state, in chunks
};

struct Rules {
  CostModel model;
  Workers workers[2];
  bool may_cut_items;
};

// What the sequences before one add up to. The list starts with the segments that are so long that
// each of their tiles gets a worker to itself, and the workers left share the rest.
struct Totals {
  uint32_t length;  // of one tile of each shared segment, in chunks, with the overhead
  uint16_t shared_segments;
  uint16_t long_segments;
  uint16_t summaries;
  uint16_t splits;
};

// One thread's part of the schedule.
struct Decision {
  Counts counts;
  int32_t pieces;  // of its sequence, or 0 if that needs nothing
  int32_t chunks;  // of each
  int32_t first_segment;
  int32_t first_summary;
  int32_t split;
  RangeStart range;  // of the worker with its number
};

inline constexpr int kMostWarps = kMostOrderedSequences / 32;

// Sums three words over the threads before this one, and over all. No 16-bit field may overflow.
__device__ __forceinline__ void scan(const Totals& own, Totals& before, Totals& all) {
  constexpr int kWords = sizeof(Totals) / sizeof(uint32_t);
  __shared__ uint32_t warp_sums[kWords][kMostWarps];
  uint32_t words[kWords];
  uint32_t sums[kWords];
  memcpy(words, &own, sizeof own);
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    uint32_t through = words[word];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t earlier = __shfl_up_sync(kFullWarp, through, distance);
      through += lane_index() >= distance ? earlier : 0;
    }
    if (lane_index() == 31) {
      warp_sums[word][warp_index()] = through;
    }
    words[word] = through - words[word];
  }
  __syncthreads();
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    const uint32_t sum = lane_index() < warp_count() ? warp_sums[word][lane_index()] : 0;
    words[word] += __reduce_add_sync(kFullWarp, lane_index() < warp_index() ? sum : 0);
    sums[word] = __reduce_add_sync(kFullWarp, sum);
  }
  memcpy(&before, words, sizeof before);
  memcpy(&all, sums, sizeof all);
}

// What the threads gather by atomics, whose order therefore cannot matter.
struct Survey {
  uint32_t sequences;
  uint32_t chunks;
  int32_t longest;
  uint32_t splittable;
  uint32_t best;    // the predicted time's high bits, then the number of the option
  uint32_t length;  // as in Totals, of all segments
};

struct Choice {
  int32_t pieces;  // of the longest sequence
  int32_t halves;
  bool in_waves;  // the segments are so even that equal numbers of them beat Stream-K
};

// A thread prices one shape of block, with the longest sequence cut into one number of pieces.
__device__ __forceinline__ Choice choose(Survey& survey, int32_t own_chunks,
                                         const CostModel& model) {
  constexpr uint32_t kOptions = 4 * kMostPieces;
  __shared__ int32_t splittable[kMostOrderedSequences];
  if (own_chunks >= 0) {
    atomicAdd(&survey.sequences, 1U);
    atomicAdd(&survey.chunks, own_chunks);
    atomicMax(&survey.longest, own_chunks);
  }
  if (model.boundary_capacity > 0 && own_chunks > kFewestPieceChunks) {
    splittable[atomicAdd(&survey.splittable, 1U)] = own_chunks;
  }
  __syncthreads();
  const int pieces = thread_index() / 2 + 1;
  Cut cut{.limit = survey.longest,
          .segments = static_cast<int32_t>(survey.sequences),
          .chunks = survey.chunks};
  const bool splits = pieces > 1 && pieces <= min(kMostPieces, model.boundary_capacity) &&
                      cut.limit > (kFewestPieceChunks - 1) * pieces;
  if (splits) {
    cut.limit = static_cast<int32_t>(ceil_div<uint32_t>(cut.limit, pieces));
#pragma unroll 2
    for (uint32_t index = 0; index < survey.splittable; ++index) {
      cut.split(splittable[index]);
    }
  }
  if (splits || pieces == 1) {
    const int halves = thread_index() % 2 + 1;
    const uint32_t time = __float_as_uint(predicted_us(model, halves, cut)) / kOptions * kOptions;
    const bool in_waves = prefers_waves(model.outputs[halves - 1], cut, model.blocks);
    atomicMin(&survey.best, time + 2 * threadIdx.x + (in_waves ? 1 : 0));
  }
  __syncthreads();
  const auto option = static_cast<int>(survey.best % kOptions);
  return {option / 4 + 1, option / 2 % 2 + 1, option % 2 == 1};
}

// A sequence among those that the workers share. Any other takes no room.
struct Entry {
  uint32_t start;  // a length, as in Totals
  int32_t first_segment;
  int32_t chunks;  // of each of its segments
};

// No range is shorter than a shared tile, so that none is cut twice.
__device__ __forceinline__ RangeStart find_range(const Entry* entries, int32_t sequences,
                                                 const Totals& all, int32_t longest_shared,
                                                 const Workers& workers, bool may_cut_items) {
  constexpr int32_t kFewestPartChunks = 2;
  const int32_t worker = thread_index();
  const int32_t long_tiles = all.long_segments * workers.tiles;
  const int32_t end = long_tiles + all.shared_segments * workers.tiles;
  const int64_t length = int64_t{all.length} * workers.tiles;
  const float range = fmaxf(__fdividef(static_cast<float>(length),
                                       static_cast<float>(max(workers.count - long_tiles, 1))),
                            static_cast<float>(longest_shared + workers.overhead));
  const int64_t place = __float2ll_rn(range * static_cast<float>(worker - long_tiles));
  if (worker <= long_tiles || worker >= workers.count || place >= length) {
    return {worker <= long_tiles && worker < workers.count ? worker : end, 0};
  }
  int index = 0;
#pragma unroll 1
  for (int step = 1 << (31 - __clz(sequences)); step > 0; step /= 2) {
    const int later = index + step;
    index =
        later < sequences && int64_t{entries[later].start} * workers.tiles <= place ? later : index;
  }
  const Entry entry = entries[index];
  const auto within = static_cast<uint32_t>(place - int64_t{entry.start} * workers.tiles);
  const auto tile_length = static_cast<uint32_t>(entry.chunks + workers.overhead);
  const auto tile =
      static_cast<int32_t>(entry.first_segment * workers.tiles + within / tile_length);
  const auto chunk = static_cast<int32_t>(within % tile_length) - workers.overhead / 2;
  if (may_cut_items && chunk >= kFewestPartChunks && entry.chunks - chunk >= kFewestPartChunks) {
    return {tile, chunk};
  }
  return {2 * chunk < entry.chunks ? tile : tile + 1, 0};
}

// By the whole block, just after a barrier. `own_chunks` are those of the thread's sequence, or -1
// if that needs nothing.
__device__ __forceinline__ Decision decide(int32_t own_chunks, int32_t sequences,
                                           const Rules& rules) {
  __shared__ Survey survey;
  __shared__ int32_t longest_shared;
  __shared__ Entry entries[kMostOrderedSequences];
  if (threadIdx.x == 0) {
    survey = {.longest = 1, .best = UINT32_MAX};
    longest_shared = 0;
  }
  __syncthreads();
  const Choice choice = choose(survey, own_chunks, rules.model);
  uint32_t pieces = own_chunks >= 0 ? 1 : 0;
  auto chunks = static_cast<uint32_t>(max(own_chunks, 0));
  if (choice.pieces > 1 && chunks > 0) {
    pieces = ceil_div(chunks, ceil_div<uint32_t>(survey.longest, choice.pieces));
    chunks = ceil_div(chunks, pieces);
  }
  const Workers& workers = rules.workers[choice.halves - 1];
  const uint32_t length = pieces * (chunks + workers.overhead);
  bool is_long = false;
  if (!choice.in_waves) {
    atomicAdd(&survey.length, length);
    __syncthreads();
    is_long = uint64_t{chunks + workers.overhead} * static_cast<uint32_t>(workers.count) >=
              uint64_t{survey.length} * static_cast<uint32_t>(workers.tiles);
    atomicMax(&longest_shared, is_long ? 0 : static_cast<int32_t>(chunks));
  }
  Totals before;
  Totals all;
  scan({.length = is_long ? 0 : length,
        .shared_segments = static_cast<uint16_t>(is_long ? 0 : pieces),
        .long_segments = static_cast<uint16_t>(is_long ? pieces : 0),
        .summaries = static_cast<uint16_t>(pieces > 1 ? pieces - 1 : 0),
        .splits = static_cast<uint16_t>(pieces > 1 ? 1 : 0)},
       before, all);
  const int32_t first_shared = all.long_segments + before.shared_segments;
  Decision result{.counts = {.halves = choice.halves,
                             .stream_k = choice.in_waves ? 0 : 1,
                             .segments = all.long_segments + all.shared_segments,
                             .summaries = all.summaries,
                             .splits = all.splits},
                  .pieces = static_cast<int32_t>(pieces),
                  .chunks = static_cast<int32_t>(chunks),
                  .first_segment = is_long ? before.long_segments : first_shared,
                  .first_summary = before.summaries,
                  .split = before.splits};
  if (!choice.in_waves) {
    entries[threadIdx.x] = {before.length, first_shared, result.chunks};
    __syncthreads();
    result.range =
        find_range(entries, sequences, all, longest_shared, workers, rules.may_cut_items);
  }
  return result;
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
