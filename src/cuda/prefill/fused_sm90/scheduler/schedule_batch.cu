// Plans a batch on the device, so that a CUDA graph can be replayed with other lengths.
//
// The same grid can screen the batch. The schedule then comes from a glance, and so may have
// sequences that the screen goes on to skip.
#include <cmath>

#include "core/sequence.hpp"
#include "cuda/prefill/fused_sm90/arguments.cuh"
#include "cuda/prefill/fused_sm90/scheduler/decision.cuh"
#include "cuda/ptx/flag.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/screen/batch.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {
namespace {

__device__ __forceinline__ void publish(const Decision& decision, int32_t blocks,
                                        const Schedule& schedule) {
  const int sequence = thread_index();
  const int first_boundary = decision.first_summary + decision.split;
  const int tokens = decision.chunks * kChunk;
  if (threadIdx.x == 0) {
    *schedule.counts = decision.counts;
  }
  if (thread_index() <= blocks) {
    schedule.ranges[threadIdx.x] = decision.range;
  }
  if (decision.pieces > 1) {
    schedule.splits[decision.split] = {sequence, first_boundary, decision.pieces};
    schedule.doubts[sequence] = 0;
  }
#pragma unroll 1
  for (int piece = 0; piece < decision.pieces; ++piece) {
    const Segment segment{sequence, piece * tokens, (piece + 1) * tokens,
                          decision.pieces > 1 ? first_boundary + piece : -1};
    schedule.segments[decision.first_segment + piece] = segment;
    if (piece + 1 < decision.pieces) {
      schedule.summaries[decision.first_summary + piece] = segment;
    }
  }
}

__device__ __forceinline__ void lower_flags(int32_t blocks, const Schedule& schedule) {
  const auto partials = static_cast<unsigned>(kBlockPartials * blocks);
#pragma unroll 1
  for (unsigned partial = (gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x;
       partial < partials; partial += gridDim.x * blockDim.x) {
    schedule.partials[partial].ready = 0;
  }
}

// The entry may hold anything until the previous kernel has ended.
__device__ __forceinline__ int32_t chunks_to_run(const Problem& problem, const Glance* glance) {
  if (threadIdx.x >= problem.sequences) {
    return -1;
  }
  const SequenceEntry entry =
      glance != nullptr ? glance->entry : entry_of(resolve_sequence(problem, threadIdx.x));
  const int32_t length = min(entry.length, static_cast<int32_t>(problem.tokens));
  return length > problem.stepped_length ? ceil_div(length, kChunk) : -1;
}

// The first block schedules. With kScreens, all of them also screen, and write `table`.
//
// The lengths seldom come from the kernel just before, so the block decides while that still runs,
// and afterwards only checks that they are the same. A layer's convolution lets it start only once
// all earlier work is complete, so it then does everything beside that.
template <bool kScreens>
__global__ void __launch_bounds__(kScreens ? kScreeningThreads : kMostOrderedSequences, 1)
    schedule_batch(const __grid_constant__ Problem problem, const Schedule schedule,
                   const __grid_constant__ Rules rules, SequenceEntry* table,
                   bool follows_convolution) {
  Glance glance;
  Decision decision;
  int32_t decided_chunks = INT32_MIN;
#pragma unroll 1
  for (bool settled = follows_convolution;; settled = true) {
    if (settled) {
      ptx::allow_next_grid();
    }
    if constexpr (kScreens) {
      glance = glance_at_batch(problem);
    }
    const int32_t chunks = chunks_to_run(problem, kScreens ? &glance : nullptr);
    if (blockIdx.x == 0 && __syncthreads_or(static_cast<int>(chunks != decided_chunks)) != 0) {
      decision = decide(chunks, static_cast<int32_t>(problem.sequences), rules);
      decided_chunks = chunks;
    }
    if (settled) {
      break;
    }
    ptx::wait_for_prior_grid();
    ptx::forget_cached_reads();
  }
  if (blockIdx.x == 0) {
    publish(decision, rules.model.blocks, schedule);
  }
  lower_flags(rules.model.blocks, schedule);
  if constexpr (kScreens) {
    screen_batch(problem, glance, table);
  }
  ptx::wait_for_prior_grid();  // so that this kernel's end implies that one's
}

Rules rules_for(const Problem& problem, const CostModel& model) {
  const auto workers_of = [&](const PassCost& pass) {
    return pass.items_per_segment == 0
               ? Workers{}
               : Workers{model.blocks / pass.worker_blocks,
                         pass.items_per_segment / pass.worker_blocks,
                         static_cast<int32_t>(std::lround(pass.item_us / pass.chunk_us))};
  };
  return {model,
          {workers_of(model.outputs[0]), workers_of(model.outputs[1])},
          may_cut_between_chunks(problem)};
}

}  // namespace

Status launch_schedule_batch(const Arguments& arguments, const CostModel& model,
                             SequenceEntry* table, const Queue& queue) {
  // A thread for each option, and for each range.
  static_assert(kScreeningThreads >= 2 * kMostPieces && kScreeningThreads > kMostBlocks);
  const Problem& problem = arguments.problem;
  const auto rounds =
      static_cast<unsigned>(ceil_div<int64_t>(problem.sequences, kScreeningThreads));
  const Grid grid{.blocks = table != nullptr
                                ? screening_blocks(problem, queue.chip, fills_in_units(problem))
                                : 1,
                  .threads = rounds * kScreeningThreads,
                  .overlaps_prior = true};
  return gpu::launch(table != nullptr ? schedule_batch<true> : schedule_batch<false>, grid, queue,
                     problem, arguments.schedule, rules_for(problem, model), table,
                     arguments.layer.filters != nullptr);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
