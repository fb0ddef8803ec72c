#include "cpu/serving/backend.hpp"

#include <algorithm>
#include <cstring>
#include <memory>

#include "cpu/backend.hpp"
#include "cpu/serving/kernels.hpp"
#include "cpu/threads.hpp"

namespace deltarule::detail::cpu {
namespace {

struct alignas(64) FloatLine {
  static constexpr size_t kFloats = 16;
  float floats[kFloats];
};

int32_t workers_for(int64_t items, const deltarule_context& context) {
  return static_cast<int32_t>(std::clamp<int64_t>(items, 1, thread_count(context)));
}

// Calls visit(worker, index of the sequence, head) for `heads` heads of each sequence.
template <typename Visit>
void share_heads(const Problem& problem, int32_t heads, int32_t workers,
                 const deltarule_context& context, Visit visit) {
  parallel(context, workers, [&](int32_t worker) {
    // Every worker gets a part of every sequence where it can, since lengths differ.
    const bool by_head = heads >= workers;
    const Range own_heads = by_head ? share_of(heads, worker, workers) : Range{0, heads};
    const Range own_sequences =
        by_head ? Range{0, problem.sequences} : share_of(problem.sequences, worker, workers);
    for (int64_t index = own_sequences.begin; index < own_sequences.end; ++index) {
      for (int64_t head = own_heads.begin; head < own_heads.end; ++head) {
        visit(worker, index, static_cast<int32_t>(head));
      }
    }
  });
}

void skip_head(const Problem& problem, const Sequence& sequence, int32_t head, int32_t faults) {
  const TokenView& out = problem.out;
  const int64_t bytes = element_bytes(out.dtype);
  for (int64_t row = sequence.first_row; row < sequence.first_row + sequence.length; ++row) {
    std::memset(static_cast<char*>(out.data) + out.offset(sequence.batch, row, head) * bytes, 0,
                problem.value_dim * bytes);
  }
  if (faults != 0 && problem.faults != nullptr) {
    __atomic_fetch_or(problem.faults, faults, __ATOMIC_RELAXED);
  }
}

}  // namespace

void run_drafts(const Problem& problem, deltarule_isa isa, const deltarule_context& context) {
  const int32_t workers =
      workers_for(std::max<int64_t>(problem.sequences, problem.value_heads), context);
  const size_t lines =
      ceil_div(DELTARULE_CPU_SELECT(isa, draft_scratch_floats)(problem), FloatLine::kFloats);
  const auto scratch = std::make_unique_for_overwrite<FloatLine[]>(lines * workers);
  const auto run = DELTARULE_CPU_SELECT(isa, run_draft_head);
  settle_skipped_rows(problem);
  share_heads(problem, problem.value_heads, workers, context,
              [&](int32_t worker, int64_t index, int32_t head) {
                DraftWork work{index, resolve_drafts(problem, index), head, {}};
                if (!work.sequence.skipped) {
                  work.log =
                      plan_log_step(problem, work.sequence,
                                    problem.serving.log.header(work.sequence.write_slot, head),
                                    accepted_of(problem, index));
                }
                if (work.sequence.skipped || work.log.faults != 0) {
                  skip_head(problem, work.sequence, head, work.sequence.faults | work.log.faults);
                } else {
                  run(problem, work, reinterpret_cast<float*>(&scratch[worker * lines]));
                }
              });
}

void run_convolution(const Problem& problem, void* convolved, int32_t dtype, deltarule_isa isa,
                     const deltarule_context& context) {
  const int32_t heads = 2 * problem.qk_heads + problem.value_heads;
  const auto run = DELTARULE_CPU_SELECT(isa, convolve_head);
  share_heads(problem, heads, workers_for(std::max<int64_t>(problem.sequences, heads), context),
              context, [&](int32_t /*worker*/, int64_t index, int32_t head) {
                if (const Sequence sequence = resolve_with_log(problem, index); !sequence.skipped) {
                  run(problem, sequence, head, convolved, dtype);
                }
              });
}

void run_gated_norm(const Problem& problem, deltarule_isa isa, const deltarule_context& context) {
  constexpr int64_t kItemsWorthAThread = 64;
  const int64_t items = problem.batch * problem.tokens * problem.value_heads;
  const int32_t workers = workers_for(items / kItemsWorthAThread, context);
  parallel(context, workers, [&](int32_t worker) {
    const Range range = share_of(items, worker, workers);
    DELTARULE_CPU_SELECT(isa, gate_rows)(problem, range.begin, range.end);
  });
}

}  // namespace deltarule::detail::cpu
