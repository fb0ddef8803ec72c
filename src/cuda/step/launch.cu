// The recurrent kernel. A block holds a strip of one state's columns in registers, so each element
// is read and written once however many tokens there are.
#include <algorithm>
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/launch.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/step/recurrence.cuh"
#include "cuda/step/sequence_grid.cuh"
#include "cuda/step/snapshots.cuh"
#include "cuda/step/staging.cuh"

namespace deltarule::detail::gpu {
namespace {

constexpr int kMostWarps = 8;

struct StripPlan {
  int64_t longest;
  int strips;  // per head
  int staged_tokens;
  RecordLayout record;
};

template <typename Tile>
__device__ __forceinline__ void clamp_state(Tile& tile, float limit) {
  tile.for_each_cell(
      [&](float& cell, int) { cell = fabsf(cell) > limit ? copysignf(limit, cell) : cell; });
}

template <typename Tile>
__device__ __forceinline__ void run_strip(const Problem& problem, const StripPlan& plan,
                                          const Sequence& sequence, Head head, Columns columns) {
  auto* records = reinterpret_cast<float*>(ptx::dynamic_shared());
  const TileWindow window{problem.key_dim, problem.value_dim,
                          columns.first + Tile::column_in_block()};
  float* shelf = records + plan.staged_tokens * plan.record.size;
  const int output_column = window.column + Tile::key_lane();
  const bool has_output = Tile::key_lane() < 4 && output_column < problem.value_dim;
  int checkpoint_entry = 0;
  int64_t token = 0;
  while (true) {
    const int count = static_cast<int>(min(sequence.length - token, int64_t{plan.staged_tokens}));
    for (int staged = threadIdx.x / 32; staged < count; staged += blockDim.x / 32) {
      const TokenPlace place{sequence.batch, sequence.first_row + token + staged, head};
      stage_token<Tile::kKeys>(problem, place, projections_at(problem, place, columns.first),
                               columns, plan.record, records + staged * plan.record.size);
    }
    int64_t output =
        TokenPlace{sequence.batch, sequence.first_row + token, head}.offset(problem, problem.out);
    Tile tile;
    if (token == 0) {
      load_tile(tile, problem.initial_state, sequence.read_slot, head.value, window);
    } else {
      unpark_tile(tile, shelf);
    }
    __syncthreads();
#pragma unroll 1
    for (int staged = 0; staged < count; ++staged, ++token, output += problem.out.token_stride) {
      const TokenResult result = run_token(tile, records + staged * plan.record.size, plan.record,
                                           Tile::column_in_block());
      if (has_output) {
        store_element(problem.out.data, problem.out.dtype, output + output_column, result.output);
      }
      if (problem.state_limit > 0) {
        clamp_state(tile, problem.state_limit);
      }
      store_token_state(tile, problem, sequence_of_block(), token, head.value, window);
      store_due_checkpoint(tile, problem, sequence_of_block(), token + 1, head.value, window,
                           checkpoint_entry);
    }
    if (token == sequence.length) {
      if (sequence.write_slot >= 0) {
        store_tile(tile, problem.final_state,
                   problem.final_state.offset(sequence.write_slot, head.value), window);
      }
      return;
    }
    // Staging needs the registers.
    park_tile(tile, shelf);
    __syncthreads();
  }
}

template <typename Tile>
__global__ void __launch_bounds__(32 * kMostWarps, 2)
    strip_kernel(const __grid_constant__ Problem problem, const __grid_constant__ StripPlan plan) {
  const int64_t index = sequence_of_block();
  const int value_head = static_cast<int>(blockIdx.x / plan.strips);
  const int strip = static_cast<int>(blockIdx.x) - value_head * plan.strips;
  const int width = static_cast<int>(blockDim.x / 32) * Tile::kColumns;
  const Head head{value_head, problem.q.head_of(value_head)};
  const Columns columns{strip * width, min(width, problem.value_dim - strip * width)};
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (index >= problem.sequences) {
    zero_uncovered_share(problem);
    return;
  }
  const Sequence sequence = resolve_sequence(problem, index);
  if (sequence.length > plan.longest) {
    return;
  }
  if (!sequence.skipped) {
    if (threadIdx.x == blockDim.x - 1 && sequence.read_slot >= 0) {
      prefetch_state(problem.initial_state, sequence.read_slot, value_head, problem.key_dim,
                     problem.value_dim, strip, plan.strips);
    }
    run_strip<Tile>(problem, plan, sequence, head, columns);
  } else if (strip == 0) {
    skip_head(problem, sequence, value_head);
  }
}

// Four warps share the staging of a token; fewer spread a small batch over every multiprocessor.
int warps_per_block(const Problem& problem, const Chip& chip, int warps_per_head) {
  const int64_t warps = problem.sequences * problem.value_heads * warps_per_head;
  const bool small = warps <= int64_t{2} * chip.multiprocessors && problem.tokens <= 2;
  return std::min(small ? 2 : 4, warps_per_head);
}

template <typename Tile>
Status launch_strips(const Problem& problem, const Queue& queue, int64_t longest) {
  const int warps_per_head = ceil_div(problem.value_dim, Tile::kColumns);
  const int warps = warps_per_block(problem, queue.chip, warps_per_head);
  StripPlan plan{};
  plan.longest = longest;
  plan.strips = ceil_div(warps_per_head, warps);
  plan.staged_tokens = warps;
  plan.record = record_layout(problem.key_dim, warps * Tile::kColumns, problem.g.per_channel,
                              problem.beta.per_channel);
  const bool one_stage = std::min(problem.tokens, longest) <= plan.staged_tokens;
  const int shelf = one_stage ? 0 : 32 * warps * Tile::kCells;
  const Grid grid{.blocks = sequence_grid(problem, int64_t{problem.value_heads} * plan.strips),
                  .threads = 32U * warps,
                  .shared_bytes = sizeof(float) * (plan.staged_tokens * plan.record.size + shelf),
                  .overlaps_prior = true};
  return launch(strip_kernel<Tile>, grid, queue, problem, plan);
}

}  // namespace

Status launch_step(const Problem& problem, const Queue& queue, int64_t longest) {
  if (problem.value_heads == 0 || (problem.sequences == 0 && !problem.cu_seqlens.present())) {
    return {};
  }
  return with_tile(padded_keys(problem.key_dim), problem.state_layout, [&]<typename Tile>(Tile*) {
    return launch_strips<Tile>(problem, queue, longest);
  });
}

}  // namespace deltarule::detail::gpu
