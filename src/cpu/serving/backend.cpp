#include "cpu/serving/backend.hpp"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>

#include "core/histories.hpp"
#include "cpu/serving/kernels.hpp"
#include "cpu/threads.hpp"

namespace deltarule::detail::cpu {
namespace {

struct alignas(64) FloatLine {
  static constexpr size_t kFloats = 16;
  float floats[kFloats];
};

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

// Calls visit(run, index of the sequence, head), where run(problem, work) runs one head.
template <typename Visit>
void share_draft_heads(const Problem& problem, deltarule_isa isa, const deltarule_context& context,
                       Visit visit) {
  const int32_t workers =
      workers_for(std::max<int64_t>(problem.sequences, problem.value_heads), context);
  const size_t lines =
      ceil_div(DELTARULE_CPU_SELECT(isa, draft_scratch_floats)(problem), FloatLine::kFloats);
  const auto scratch = std::make_unique_for_overwrite<FloatLine[]>(lines * workers);
  const auto run_head = DELTARULE_CPU_SELECT(isa, run_draft_head);
  share_heads(problem, problem.value_heads, workers, context,
              [&](int32_t worker, int64_t index, int32_t head) {
                const auto run = [&](const Problem& own, const DraftWork& work) {
                  run_head(own, work, reinterpret_cast<float*>(&scratch[worker * lines]));
                };
                visit(run, index, head);
              });
}

// A problem with no tokens that updates the starting states in place.
Problem flushing(const Problem& problem, bool other_layout) {
  Problem flush = problem;
  StateView pool = starting_pool(problem);
  if (other_layout) {
    const bool by_key = problem.state_layout == DELTARULE_STATE_KV;
    flush.state_layout = by_key ? DELTARULE_STATE_VK : DELTARULE_STATE_KV;
    std::swap(pool.key_stride, pool.value_stride);
  }
  flush.initial_state = flush.final_state = pool;
  flush.serving.resumes_token_state = false;
  flush.serving.log.only_flushes = true;
  return flush;
}

void move_history(const Problem& problem, const LogHeader& header, int64_t slot, int32_t accepted) {
  const ChannelView& view = problem.serving.convolution.state;
  auto* data = static_cast<char*>(view.data);
  const int bytes = element_bytes(view.dtype);
  roll_back_history(problem, header, slot, accepted, 0, 1, [&](int64_t from, int64_t to) {
    std::memcpy(data + to * bytes, data + from * bytes, bytes);
  });
}

}  // namespace

void flush_log(const Problem& problem, deltarule_isa isa, const deltarule_context& context) {
  const LogView& log = problem.serving.log;
  const Problem flushes[] = {flushing(problem, false), flushing(problem, true)};
  // Sequences may read one slot together, so one worker takes a head through all of them.
  Problem by_heads = problem;
  by_heads.sequences = 1;
  share_draft_heads(by_heads, isa, context, [&](const auto& run, int64_t /*one*/, int32_t head) {
    for (int64_t index = 0; index < problem.sequences; ++index) {
      const Sequence sequence = resolve_sequence(problem, index);
      if (LogHeader* header = starting_header(problem, sequence, head)) {
        const LogStep step = plan_flush(problem, *header, accepted_of(problem, index));
        const Sequence in_place{.read_slot = sequence.read_slot, .write_slot = sequence.read_slot};
        if (step.stores_before) {
          run(flushes[has_other_layout(problem, *header) ? 1 : 0], {index, in_place, head, step});
        }
        if (head == 0) {
          move_history(problem, *header, sequence.read_slot, accepted_of(problem, index));
        }
        clear_log(log, 0, *header);
      }
      clear_written_logs(problem, sequence, index, head);
    }
  });
}

void run_drafts(const Problem& problem, deltarule_isa isa, const deltarule_context& context) {
  const LogView& log = problem.serving.log;
  share_draft_heads(problem, isa, context, [&](const auto& run, int64_t index, int32_t head) {
    const Sequence sequence = resolve_sequence(problem, index);
    if (!sequence.skipped && (!log.takes_tokens() || sequence.length <= log.capacity)) {
      const LogHeader* header =
          log.takes_tokens() ? log.header(sequence.write_slot, head) : nullptr;
      run(problem, {index, sequence, head,
                    plan_log_step(problem, sequence, header, accepted_of(problem, index))});
    }
  });
}

void run_convolution(const Problem& problem, const Problem& convolved, deltarule_isa isa,
                     const deltarule_context& context) {
  const int32_t heads = 2 * problem.qk_heads + problem.value_heads;
  const auto run = DELTARULE_CPU_SELECT(isa, convolve_head);
  share_heads(problem, heads, workers_for(std::max<int64_t>(problem.sequences, heads), context),
              context, [&](int32_t /*worker*/, int64_t index, int32_t head) {
                run(problem, index, head, convolved);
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
