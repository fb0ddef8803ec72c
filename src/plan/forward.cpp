#include "plan/forward.hpp"

#include <string>

#include "core/stages.hpp"
#include "plan/serving.hpp"

namespace deltarule::detail {
namespace {

size_t aligned(size_t bytes) { return ceil_div(bytes, kWorkspaceAlignment) * kWorkspaceAlignment; }

Status check_fits_block(const Problem& recurrence, const Chip& chip) {
  const size_t needed = plan_heads(recurrence, chip).shared_bytes;
  if (needed > static_cast<size_t>(chip.shared_bytes)) {
    return {DELTARULE_UNSUPPORTED,
            "drafts: expected a log capacity and a count of drafts that fit this GPU's " +
                std::to_string(chip.shared_bytes) + " bytes of shared memory, got ones that need " +
                std::to_string(needed)};
  }
  return {};
}

// The head kernel can step through a prompt, but a batch that probably has one is worth a prefill.
bool probably_has_prompts(const Problem& problem) {
  const LogView& log = problem.serving.log;
  const int64_t logged = problem.sequences * (log.holds_drafts ? log.capacity : 1);
  return problem.invariant || problem.tokens - logged > kLongestHiddenPrompt;
}

Status plan_drafts(const Problem& recurrence, const Chip& chip, deltarule_algorithm algorithm,
                   deltarule_isa isa, ForwardPlan& plan) {
  DELTARULE_TRY(check_fits_block(recurrence, chip));
  plan.runs_heads = true;
  if (may_outgrow_log(recurrence) && algorithm == DELTARULE_ALGORITHM_AUTO &&
      recurrence.sequences > 0 && recurrence.value_heads > 0 && probably_has_prompts(recurrence)) {
    const int64_t capacity = recurrence.serving.log.capacity;
    plan.flushes_log = plan_chunked(longer_than(recurrence, capacity), chip, isa, plan.recurrence);
  }
  return {};
}

}  // namespace

size_t screen_bytes(const Problem& problem) {
  return aligned(sizeof(SequenceEntry) * problem.sequences);
}

Status plan_forward(const Problem& problem, const Chip& chip, deltarule_algorithm algorithm,
                    deltarule_isa isa, ForwardPlan& plan) {
  plan = {};
  const Serving& serving = problem.serving;
  const Problem recurrence = without_layer(problem, nullptr, problem.q.dtype);
  if (serving.logs_or_branches()) {
    DELTARULE_TRY(plan_drafts(recurrence, chip, algorithm, isa, plan));
  } else {
    DELTARULE_TRY(plan_cuda(recurrence, chip, algorithm, isa, plan.recurrence));
  }
  plan.flushes_log = plan.flushes_log || serving.log.only_flushes;
  plan.fuses_layer = serving.has_layer() && !is_chunked(plan) && can_fuse_layer(problem, chip);
  plan.runs_heads = plan.runs_heads || plan.fuses_layer;
  // A block of a decode kernel can compare its sequence with only so many others.
  const bool too_many = problem.cu_seqlens.present() && problem.sequences > kMostComparedSequences;
  plan.screens = plan.flushes_log || too_many || (is_chunked(plan) && problem.has_indices());
  plan.convolved_at = plan.screens ? screen_bytes(problem) : 0;
  plan.recurrence_at = plan.convolved_at +
                       (plan.fuses_layer ? 0 : aligned(convolved_bytes(problem, problem.q.dtype)));
  plan.workspace_bytes = plan.recurrence_at + plan.recurrence.workspace_bytes;
  return {};
}

bool is_chunked(const ForwardPlan& plan) { return plan.recurrence.kernel != CudaKernel::kStep; }

const char* kernel_name(const ForwardPlan& plan) {
  if (plan.runs_heads && !is_chunked(plan)) {
    return plan.fuses_layer ? "cuda_layer" : "cuda_drafts";
  }
  return kernel_name(plan.recurrence);
}

}  // namespace deltarule::detail
