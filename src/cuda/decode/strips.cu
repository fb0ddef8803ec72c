// The general decode kernel. A block holds a strip of one state's columns in registers, so each
// element is read and written once however many tokens there are.
#include <cstdint>

#include "cuda/decode/backend.hpp"
#include "cuda/decode/prefetch.cuh"
#include "cuda/decode/recurrence.cuh"
#include "cuda/decode/sequence_grid.cuh"
#include "cuda/decode/snapshots.cuh"
#include "cuda/decode/staging.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/screen/in_block.cuh"
#include "plan/decode.hpp"

namespace deltarule::detail::gpu {
namespace {

struct Strip {
  Head head;
  int index;  // within the head
  int first_column;
  int columns;
};

// Follows the staging of a warp's token.
__device__ __forceinline__ void spare_decay(const Problem& problem, float* record, uint32_t row) {
  if (problem.single_decay && row > 0 && lane_index() == 0) {
    reinterpret_cast<RecordScales*>(record)->decay = 1.0F;
  }
}

// Out of line, or the compiler hoists half of it into the path of a one-token call.
template <int kKeys, bool kVectorised>
__device__ __noinline__ void stage_later_token(const Problem& problem, const RecordLayout& layout,
                                               TokenPlace place, int first_column, int columns) {
  float* record = reinterpret_cast<float*>(ptx::dynamic_shared()) + threadIdx.x / 32 * layout.size;
  TokenStager<kKeys, kVectorised, true>(problem, rows_of_lane(problem, place, first_column),
                                        columns, layout, record)
      .stage([] {});
  spare_decay(problem, record, place.row);
}

// Each warp stages one token, and then all of them run those tokens in order.
template <typename Tile>
__device__ __forceinline__ void run_strip(const Problem& problem, const StripPlan& plan,
                                          const Sequence& sequence, const Strip& strip,
                                          int64_t longest) {
  auto* records = reinterpret_cast<float*>(ptx::dynamic_shared());
  const int length = static_cast<int>(sequence.length);
  const int warp = static_cast<int>(threadIdx.x / 32);
  const int column = strip.first_column + Tile::column_in_block();
  const TokenRows first_rows =
      rows_of_lane(problem, place_of(sequence, warp, strip.head), strip.first_column);
  const TilePlace start =
      starting_place(problem, sequence, sequence_of_block(), strip.head.value, column);
  const TileAddress<Tile> source(problem, start, sequence.read_slot >= 0);
  OutputCursor<Tile> output(problem, place_of(sequence, 0, strip.head), column);
  wait_unless_beside_prefill(longest);
  ptx::allow_next_grid();

  Tile tile;
  begin_load(tile, source);
  if (warp < length) {
    stage_token<Tile::kKeys, Tile::kVectorised>(problem, first_rows, strip.columns, plan.record,
                                                records + warp * plan.record.size, [] {});
    spare_decay(problem, records + warp * plan.record.size, warp);
  }
  prefetch_ahead(problem, plan.prefetch, sequence_of_block(), strip.head.value, strip.index);
  __syncthreads();
  finish_load(tile, source.dtype);
  int checkpoint_entry = 0;
#pragma unroll 1
  for (int token = 0, staged = 0; token < length; ++token, ++staged) {
    if (__builtin_expect(staged == plan.warps, 0)) {
      staged = 0;
      __syncthreads();
      if (warp < length - token) {
        stage_later_token<Tile::kKeys, Tile::kVectorised>(
            problem, plan.record, place_of(sequence, token + warp, strip.head), strip.first_column,
            strip.columns);
      }
      __syncthreads();
    }
    const float* record = records + staged * plan.record.size;
    output.write(problem, run_token(tile, record, plan.record, Tile::column_in_block()).output);
    if (__builtin_expect(plan.stores_on_the_way, 0)) {
      if (problem.state_limit > 0) {
        clamp_state(tile, problem.state_limit);
      }
      const int head = ptx::opaque(strip.head.value);
      store_token_state(tile, problem, sequence_of_block(), token, head, ptx::opaque(column));
      store_due_checkpoint(tile, problem, sequence_of_block(), token + 1, head, ptx::opaque(column),
                           checkpoint_entry);
    }
  }
  if (sequence.write_slot >= 0) {
    store_final_state(tile, problem, sequence, strip.head.value, column);
  }
}

// Room for a Sequence, whose initialisers a __shared__ variable cannot have. With the same field
// types, the compiler still splits it into scalars.
struct SequenceStorage {
  int64_t batch, first_row, length, read_slot, write_slot;
  uint32_t faults;
  bool skipped;
};
static_assert(sizeof(SequenceStorage) == sizeof(Sequence));

template <typename Tile>
__global__ void __launch_bounds__(Tile::kMostThreads, 2)
    strip_kernel(const __grid_constant__ Problem problem, const __grid_constant__ StripPlan plan,
                 int64_t longest) {
  const int64_t index = sequence_of_block();
  const int head = static_cast<int>(blockIdx.x / plan.strips);
  const int in_head = static_cast<int>(blockIdx.x) - head * plan.strips;
  const int width = plan.warps * Tile::kColumns;
  const Strip strip{{head, problem.q.head_of(head)},
                    in_head,
                    in_head * width,
                    min(width, problem.value_dim - in_head * width)};
  prefetch_if_first(problem, plan.prefetch, index, head, in_head);
  // Without indices, every address can be worked out while the previous kernel still runs.
  if (plan.has_indices) {
    wait_unless_beside_prefill(longest);
  }
  if (index >= problem.sequences) {
    fill_unclaimed_share(problem);
    return;
  }
  // In shared memory, since the token loop has no register to spare.
  __shared__ SequenceStorage storage;
  auto& sequence = reinterpret_cast<Sequence&>(storage);
  const Sequence found = find_sequence(problem, plan.indices, index);
  if (threadIdx.x == 0) {
    sequence = found;
  }
  __syncthreads();
  if (sequence.length > longest) {
    return;
  }
  if (!sequence.skipped) {
    run_strip<Tile>(problem, plan, sequence, strip, longest);
  } else if (in_head == 0) {
    skip_head(problem, sequence, index, head);
  }
}

}  // namespace

Status launch_strips(const Problem& problem, const Queue& queue, int64_t longest) {
  StripPlan plan = plan_strips(problem);
  if (longest < INT64_MAX) {
    plan.prefetch.first = 0;  // they may all be prompts
  }
  const Grid grid{
      .blocks = sequence_grid(problem, int64_t{problem.value_heads} * plan.strips, longest),
      .threads = 32U * plan.warps,
      .shared_bytes = plan.shared_bytes,
      .overlaps_prior = true};
  return with_tile(plan.tile, [&]<typename Tile>(Tile*) {
    return launch(strip_kernel<Tile>, grid, queue, problem, plan, longest);
  });
}

}  // namespace deltarule::detail::gpu
