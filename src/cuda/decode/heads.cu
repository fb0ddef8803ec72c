// The decode kernel for logs and trees. Both need a head's columns together, so one block stages
// all of a short sequence and then takes the head's strips in turn.
#include <cstdint>

#include "core/drafts.hpp"
#include "cuda/decode/backend.hpp"
#include "cuda/decode/head_work.cuh"
#include "cuda/decode/prefetch.cuh"
#include "cuda/decode/recurrence.cuh"
#include "cuda/decode/sequence_grid.cuh"
#include "cuda/decode/snapshots.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/screen/in_block.cuh"
#include "plan/decode_heads.hpp"

namespace deltarule::detail::gpu {
namespace {

constexpr int kLogWarps = 4;

// The last warp is the least likely to have a token to stage, so it works out the block's task.
__device__ __forceinline__ int lane_in_last_warp() {
  return static_cast<int>(threadIdx.x + 32 - blockDim.x);
}

// The last warps load the log, since they wait for its count and the first have tokens to stage.
__device__ __forceinline__ void begin_loading_log(const HeadWork& work) {
  const LogView& log = work.problem.serving.log;
  const int loaders = min(static_cast<int>(blockDim.x / 32), kLogWarps);
  const auto first = static_cast<int>((blockDim.x - 1 - threadIdx.x) / 32);
  if (first >= loaders) {
    return;
  }
  // The header of a fresh or a faulty log can hold anything.
  const uint2 counts = __ldcg(reinterpret_cast<const uint2*>(work.stored_header()));
  const auto count =
      static_cast<int>(min(counts.x + counts.y, static_cast<uint32_t>(log.capacity)));
  if (const int at = 4 * lane_in_last_warp(); at >= 0 && at < kLogHeaderFloats) {
    ptx::copy_async_16(ptx::shared_address(HeadWork::shared(at)),
                       reinterpret_cast<const float*>(work.stored_header()) + at);
  }
#pragma unroll 1
  for (int entry = first; entry < count; entry += loaders) {
    const float* source = log.entry(work.stored_header(), entry);
#pragma unroll 1
    for (int at = first_channel_of_lane(); at < work.plan.record.query; at += kChannelsPerWarp) {
      ptx::copy_async_16(ptx::shared_address(work.entry(entry) + at), source + at);
    }
  }
  ptx::commit_copies();
}

template <typename Tile, typename Meanwhile>
__device__ __forceinline__ void stage(const HeadWork& work, int token, const Meanwhile& meanwhile) {
  const Problem& problem = work.problem;
  stage_token<Tile::kKeys, Tile::kVectorised>(problem, rows_of_lane(problem, work.place(token), 0),
                                              problem.value_dim, work.plan.record,
                                              work.record(token), meanwhile);
}

// Replays the records first + i * stride, for each bit i of `chosen`.
template <typename Tile>
__device__ __forceinline__ void replay(Tile& tile, const HeadWork& work, const float* first,
                                       int stride, uint32_t chosen, int column) {
#pragma unroll 1
  for (; chosen != 0; chosen &= chosen - 1) {
    replay_token(tile, first + (__ffs(static_cast<int>(chosen)) - 1) * stride, work.plan.record,
                 column);
  }
}

// Calls visit(run, its place on the shelf where a tree keeps its root).
template <typename Tile, typename Visit>
__device__ __forceinline__ void for_each_shelved(const HeadWork& work, Visit visit) {
  auto* shelf = reinterpret_cast<float4*>(HeadWork::shared(work.plan.shelf_at)) +
                threadIdx.x / 32 * 32 * Tile::kRuns + threadIdx.x % 32;
#pragma unroll
  for (int run = 0; run < Tile::kRuns; ++run) {
    visit(run, shelf[32 * run]);
  }
}

template <typename Tile>
__device__ __forceinline__ void run_tokens(Tile& tile, const HeadWork& work, int column) {
  const Problem& problem = work.problem;
  const RecordLayout& layout = work.plan.record;
  const bool is_tree = work.has_tree();
  if (is_tree) {
    for_each_shelved<Tile>(work, [&](int run, float4& shelved) { shelved = tile.run(run); });
  }
  OutputCursor<Tile> output(problem, work.place(0), column);
#pragma unroll 1
  for (int token = 0; token < work.length(); ++token) {
    if (is_tree && token > 0) {
      const uint32_t ancestors = work.lineages()[token] & low_bits(token);
      if (ancestors != work.lineages()[token - 1]) {
        __syncwarp();
        for_each_shelved<Tile>(work, [&](int run, float4& shelved) { tile.set_run(run, shelved); });
        replay(tile, work, work.record(0), layout.size, ancestors, column);
      }
    }
    float* record = work.record(token);
    const TokenResult result = run_token(tile, record, layout, column);
    __syncwarp();
    if (Tile::key_lane() == 0) {
      store_four(record + layout.value + column, result.update);
    }
    output.write(problem, result.output);
    if (!work.has_log()) {
      store_token_state(tile, problem, sequence_of_block(), token, work.task.head, column);
    }
  }
}

template <typename Tile>
__device__ __forceinline__ void begin_loading_strip(Tile& tile, const HeadWork& work, int column) {
  const Sequence& sequence = work.task.sequence;
  const StateView& pool = work.problem.initial_state;
  const TilePlace start =
      work.uses == Uses::kLogAlone
          ? TilePlace{pool, pool.offset(sequence.read_slot, work.task.head), column}
          : starting_place(work.problem, sequence, sequence_of_block(), work.task.head, column);
  begin_load(tile, TileAddress<Tile>(work.problem, start, sequence.read_slot >= 0));
}

// The first strip is on its way into `tile`. Padding is whole warps wide, so a warp leaves as one.
template <typename Tile>
__device__ __forceinline__ void run_strips(Tile& tile, const HeadWork& work) {
  const Problem& problem = work.problem;
  for (int column = Tile::column_in_block();;) {
    finish_load(tile, starting_pool(problem).dtype);
    replay(tile, work, work.entry(0), work.plan.record.query, work.task.log.replayed, column);
    if (work.task.log.stores_before) {
      store_final_state(tile, problem, work.task.sequence, work.task.head, column);
    }
    run_tokens(tile, work, column);
    if (work.task.log.stores_after) {
      store_final_state(tile, problem, work.task.sequence, work.task.head, column);
    }
    column += static_cast<int>(blockDim.x / 32) * Tile::kColumns;
    if (__builtin_expect(column >= work.padded_columns(), 1)) {
      return;
    }
    begin_loading_strip(tile, work, column);
  }
}

__device__ __forceinline__ void append_to_log(const HeadWork& work) {
  const LogView& log = work.problem.serving.log;
  by_warps(work.task.log.appended, [&](int token) {
    float* destination = log.entry(work.stored_header(), work.task.log.kept + token);
#pragma unroll 1
    for (int at = first_channel_of_lane(); at < work.plan.record.query; at += kChannelsPerWarp) {
      store_four(destination + at, load_four(work.record(token) + at));
    }
  });
  if (static_cast<int>(threadIdx.x) < work.task.log.appended) {
    work.stored_header()->lineage[threadIdx.x] = work.lineages()[threadIdx.x];
  }
  if (threadIdx.x == 0) {
    close_log_step(work.problem, work.task.log, work.length(), *work.stored_header());
  }
}

// Starts every load at once, and returns when the records, the log and `kept` are in shared memory.
template <typename Tile>
__device__ __forceinline__ void load_head(Tile& tile, const HeadWork& work, HeadTask& kept) {
  if (work.has_log()) {
    begin_loading_log(work);
  }
  if (lane_in_last_warp() == 0) {
    kept = work.task;
    kept.accepted = accepted_of(work.problem, sequence_of_block());
  }
  if (const int token = static_cast<int>(blockDim.x - 1 - threadIdx.x); token < work.length()) {
    work.lineages()[token] = work.has_tree() ? lineage_of(work.problem, sequence_of_block(), token)
                                             : low_bits(token + 1);
  }
  const int warps = static_cast<int>(blockDim.x / 32);
  by_warps(work.length() - warps, [&](int later) { stage<Tile>(work, warps + later, [] {}); });
  // The whole block waits for the tokens, so their loads must not queue behind the state's.
  const auto load_strip = [&] { begin_loading_strip(tile, work, Tile::column_in_block()); };
  if (const int token = static_cast<int>(threadIdx.x / 32); token < work.length()) {
    stage<Tile>(work, token, load_strip);
  } else {
    load_strip();
  }
  ptx::wait_copies<0>();
  __syncwarp();
  if (lane_in_last_warp() == 0) {
    kept.log = plan_log_step(work.problem, kept.sequence,
                             reinterpret_cast<LogHeader*>(HeadWork::shared(0)), kept.accepted);
  }
  __syncthreads();
}

template <typename Tile>
__device__ __forceinline__ void run_head(Tile& tile, const HeadWork& work) {
  run_strips(tile, work);
  __syncthreads();
  if (work.has_log()) {
    append_to_log(work);
  }
}

// A sequence that is too long for its log, in a batch that seemed to have none.
template <typename Tile>
__device__ __noinline__ void run_prompt(const Problem& problem, const HeadPlan& plan,
                                        HeadTask task) {
  const HeadWork work{problem, plan, task, Uses::kLogAlone};
  const LogView& log = problem.serving.log;
  task.log = plan_log_step(problem, task.sequence, work.stored_header(),
                           accepted_of(problem, sequence_of_block()));
  if (task.log.faults != 0) {
    add_faults(task.sequence, task.log.faults);
    skip_head(problem, task.sequence, sequence_of_block(), task.head);
    return;
  }
#pragma unroll 1
  for (int first = 0; first < work.padded_columns(); first += plan.warps * Tile::kColumns) {
    const int column = first + Tile::column_in_block();
    const bool has_columns = column < work.padded_columns();
    Tile tile;
    begin_loading_strip(tile, work, column);
    finish_load(tile, problem.initial_state.dtype);
    replay(tile, work, log.entry(work.stored_header(), 0), log.entry_floats,
           has_columns ? task.log.replayed : 0, column);
    OutputCursor<Tile> output(problem, work.place(0), column);
#pragma unroll 1
    for (int done = 0; done < work.length(); done += plan.staged_tokens) {
      const int count = min(plan.staged_tokens, work.length() - done);
      by_warps(count, [&](int token) {
        TokenStager<Tile::kKeys, Tile::kVectorised, true>(
            problem, rows_of_lane(problem, work.place(done + token), 0), problem.value_dim,
            plan.record, work.record(token))
            .stage([] {});
      });
      __syncthreads();
#pragma unroll 1
      for (int token = 0; has_columns && token < count; ++token) {
        output.write(problem, run_token(tile, work.record(token), plan.record, column).output);
      }
      __syncthreads();
    }
    store_final_state(tile, problem, task.sequence, task.head, column);
  }
  if (threadIdx.x == 0) {
    clear_log(log, work.length(), *work.stored_header());
  }
}

template <typename Tile, Uses kUses>
__global__ void __launch_bounds__(Tile::kMostThreads, 2)
    head_kernel(const __grid_constant__ Problem problem, const __grid_constant__ HeadPlan plan,
                int64_t longest) {
  const int64_t index = sequence_of_block();
  const Head head{static_cast<int>(blockIdx.x), problem.q.head_of(static_cast<int>(blockIdx.x))};
  prefetch_if_first(problem, plan.prefetch, index, head.value, 0);
  wait_unless_beside_prefill(longest);
  ptx::allow_next_grid();
  if (index >= problem.sequences) {
    fill_unclaimed_share(problem);
    return;
  }
  const Sequence sequence = find_sequence<kUses == Uses::kLogAlone>(problem, plan.indices, index);
  if (__builtin_expect(sequence.skipped || sequence.length > plan.staged_tokens, 0)) {
    if (sequence.skipped) {
      skip_head(problem, sequence, index, head.value);
    } else if (sequence.length <= longest) {
      run_prompt<Tile>(problem, plan, {sequence, {}, head.value, head.key, 0});
    }
    return;
  }
  // From the barrier on, this copy frees the registers for the state. A spill would wait behind
  // the other block's loads.
  auto& kept = *reinterpret_cast<HeadTask*>(HeadWork::shared(plan.task_at));
  Tile tile;
  load_head(tile, {problem, plan, {sequence, {}, head.value, head.key, 0}, kUses}, kept);
  prefetch_ahead(problem, plan.prefetch, sequence_of_block(), kept.head, 0);
  const HeadWork work{problem, plan, kept, kUses};
  if (work.has_log()) {
    prefetch_log_header(problem, plan.prefetch, sequence_of_block(), kept.head);
  }
  if (__builtin_expect(kept.log.faults != 0, 0)) {
    Sequence faulty = kept.sequence;
    faulty.faults = kept.log.faults;
    skip_head(problem, faulty, sequence_of_block(), kept.head);
  } else {
    run_head(tile, work);
  }
}

template <typename Tile>
auto kernel_for(const Problem& problem) {
  if constexpr (Tile::kVectorised && Tile::kKeys <= 128) {
    if (!problem.serving.parents.present()) {
      return head_kernel<Tile, Uses::kLogAlone>;
    }
  }
  return head_kernel<Tile, Uses::kAnything>;
}

}  // namespace

Status launch_heads(const Problem& problem, const Queue& queue, int64_t longest) {
  HeadPlan plan = plan_heads(problem, queue.chip);
  if (longest < INT64_MAX) {
    plan.prefetch.first = 0;  // they may all be prompts
  }
  const Grid grid{.blocks = sequence_grid(problem, problem.value_heads, longest),
                  .threads = 32U * plan.warps,
                  .shared_bytes = plan.shared_bytes,
                  .overlaps_prior = true};
  return with_tile(plan.tile, [&]<typename Tile>(Tile*) {
    return launch(kernel_for<Tile>(problem), grid, queue, problem, plan, longest);
  });
}

}  // namespace deltarule::detail::gpu
