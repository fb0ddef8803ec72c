// Brings the slots that sequences read up to date, and empties the logs of those that they write.
// A replay needs no sum, so a thread takes any cells, in either layout and at any alignment.
#include <cstdint>

#include "core/drafts.hpp"
#include "cuda/decode/backend.hpp"
#include "cuda/decode/sequence_grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/screen/in_block.cuh"

namespace deltarule::detail::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsInFlight = 16;

// Rounds as replay_token() does. Neighbouring threads go along the rows.
__device__ __forceinline__ void replay_into_state(const Problem& problem, LogHeader* header,
                                                  uint32_t chosen, int64_t state) {
  const StateView& pool = starting_pool(problem);
  const RecordLayout layout = record_layout(problem.key_dim, problem.value_dim, true, false);
  const bool by_key = problem.state_layout == DELTARULE_STATE_KV;
  const bool rows_are_keys = by_key != has_other_layout(problem, *header);
  const int64_t row_stride = by_key ? pool.key_stride : pool.value_stride;
  const int rows = by_key ? problem.key_dim : problem.value_dim;
  const int width = by_key ? problem.value_dim : problem.key_dim;
#pragma unroll 1
  for (int item = static_cast<int>(threadIdx.x); item < ceil_div(rows, kRowsInFlight) * width;
       item += kThreads) {
    const int first_row = item / width * kRowsInFlight;
    const int at = item % width;
    const auto for_each_row = [&](auto visit) {
#pragma unroll
      for (int step = 0; step < kRowsInFlight; ++step) {
        if (first_row + step < rows) {
          visit(step, first_row + step);
        }
      }
    };
    float cells[kRowsInFlight];
    for_each_row([&](int step, int row) {
      cells[step] = load_element(pool.data, pool.dtype, state + row * row_stride + at);
    });
#pragma unroll 1
    for (uint32_t rest = chosen; rest != 0; rest &= rest - 1) {
      const float* entry = problem.serving.log.entry(header, __ffs(static_cast<int>(rest)) - 1);
      const float head_decay = entry[0];
      for_each_row([&](int step, int row) {
        const int key = rows_are_keys ? row : at;
        const int column = rows_are_keys ? at : row;
        const float decay = head_decay == kDecayPerChannel ? entry[layout.decay + key] : head_decay;
        cells[step] = fmaf(entry[RecordLayout::kKey + key], entry[layout.value + column],
                           __fmul_rn(cells[step], decay));
      });
    }
    for_each_row([&](int step, int row) {
      store_element(pool.data, pool.dtype, state + row * row_stride + at, cells[step]);
    });
  }
}

// Of the sequences that read one slot, the first flushes it, while the others look at its header.
__device__ __forceinline__ bool flushes_its_slot(const Problem& problem, const Sequence& sequence,
                                                 const LogHeader& header) {
  const bool is_in_use = (header.committed | header.drafts | header.prompt) != 0;
  if (__syncthreads_or(threadIdx.x == 0 && is_in_use) == 0) {
    return false;
  }
  const bool may_be_shared = !problem.pools.in_place || sequence.read_slot != sequence.write_slot;
  bool follows_another = false;
  for (int64_t other = threadIdx.x; may_be_shared && other < sequence_of_block();
       other += kThreads) {
    follows_another |= resolve_sequence(problem, other).read_slot == sequence.read_slot;
  }
  return __syncthreads_or(follows_another) == 0;
}

__global__ void __launch_bounds__(kThreads)
    flush_log_kernel(const __grid_constant__ Problem problem) {
  const int64_t index = sequence_of_block();
  const int head = static_cast<int>(blockIdx.x);
  ptx::wait_for_prior_grid();
  ptx::allow_next_grid();
  if (index >= problem.sequences) {
    return;
  }
  Sequence sequence = screen_in_block<true>(problem, index);
  LogHeader* header = starting_header(problem, sequence, head);
  if (header != nullptr && flushes_its_slot(problem, sequence, *header)) {
    const LogStep step = plan_flush(problem, *header, accepted_of(problem, index));
    add_faults(sequence, step.faults);
    if (step.stores_before) {
      replay_into_state(problem, header, step.replayed,
                        starting_pool(problem).offset(sequence.read_slot, head));
    }
    __syncthreads();
    if (threadIdx.x == 0 && !sequence.skipped) {
      clear_log(problem.serving.log, 0, *header);
    }
  }
  if (threadIdx.x == 0 && sequence.faults != 0) {
    report_faults(problem, index, sequence.faults);
  } else if (threadIdx.x == 0) {
    clear_written_logs(problem, sequence, index, head);
  }
}

}  // namespace

Status launch_flush(const Problem& problem, const Queue& queue) {
  if (problem.sequences == 0 || problem.value_heads == 0) {
    return {};
  }
  const Grid grid{.blocks = sequence_grid(problem, problem.value_heads),
                  .threads = kThreads,
                  .overlaps_prior = true};
  return launch(flush_log_kernel, grid, queue, problem);
}

}  // namespace deltarule::detail::gpu
