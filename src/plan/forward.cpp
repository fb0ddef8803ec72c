#include "plan/forward.hpp"

#include <string>

#include "plan/alignment.hpp"
#include "plan/decode.hpp"
#include "plan/decode_heads.hpp"
#include "plan/workspace.hpp"

namespace deltarule::detail {
namespace {

namespace fused = gpu::prefill::fused_sm90;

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
                   ForwardPlan& plan) {
  DELTARULE_TRY(check_fits_block(recurrence, chip));
  if (may_outgrow_log(recurrence) && algorithm == DELTARULE_ALGORITHM_AUTO &&
      recurrence.sequences > 0 && recurrence.value_heads > 0 && probably_has_prompts(recurrence)) {
    const int64_t capacity = recurrence.serving.log.capacity;
    plan.flushes_log = plan_chunked(longer_than(recurrence, capacity), chip, plan.recurrence);
  }
  return {};
}

// What a prefill reads. Rounding similar keys to bf16 would cost more than the whole recurrence
// does, and unit keys fit fp16. A warp of the convolution can normalise a head of 128.
Convolved for_prefill(const Problem& problem, Convolved::Values values) {
  const bool unit = problem.l2_norm && element_bytes(problem.q.dtype) == 2 &&
                    problem.key_dim == fused::kHeadDim && is_vectorised(problem);
  return {.dtype = unit ? DELTARULE_F16 : problem.q.dtype, .values = values, .has_unit_keys = unit};
}

// Hopper's prefill convolves v and normalises by itself, and leaves the decodes to the kernel that
// does the same.
bool plan_fused_layer(const Problem& problem, const Chip& chip, ForwardPlan& plan) {
  const int64_t stepped = plan.recurrence.stepped_length;
  if (!is_chunked(plan) || !chip.has_wgmma || problem.serving.logs_or_branches() ||
      (stepped >= 0 && !prefers_direct_layer(problem, chip, stepped))) {
    return false;
  }
  const Convolved convolved = for_prefill(problem, Convolved::Values::kUntouched);
  const Problem prompts = longer_than(with_convolved_inputs(problem, convolved), stepped);
  if (!fused::accepts_layer(prompts, chip) || !loads_as_tiles(problem.q) ||
      !loads_as_tiles(problem.k)) {
    return false;
  }
  plan.convolved = convolved;
  plan.recurrence.kernel = CudaKernel::kFused;
  plan.recurrence.fused = fused::make_plan(prompts, chip);
  plan.recurrence.workspace_bytes = plan.recurrence.fused.workspace_bytes;
  return true;
}

void plan_layer_and_decode(const Problem& problem, const Chip& chip, ForwardPlan& plan) {
  const Serving& serving = problem.serving;
  const bool decodes = !is_chunked(plan) || plan.recurrence.stepped_length >= 0;
  if (is_chunked(plan) ? plan_fused_layer(problem, chip, plan)
                       : prefers_direct_layer(problem, chip, INT64_MAX)) {
    plan.convolves = is_chunked(plan);
    plan.decode = decodes ? DecodeKernel::kDirectLayer : DecodeKernel::kNone;
    return;
  }
  plan.convolves = serving.convolution.present();
  plan.normalises = serving.norm.present();
  if (!is_chunked(plan) && has_short_layer(problem)) {
    plan.convolved = {.dtype = DELTARULE_F32};
  }
  if (serving.logs_or_branches()) {
    plan.decode = DecodeKernel::kHeads;
  } else if (decodes) {
    const bool direct =
        prefers_direct(without_layer(problem, plan.convolved), longest_decode(plan));
    plan.decode = direct ? DecodeKernel::kDirect : DecodeKernel::kStrips;
  }
}

void lay_out_workspace(const Problem& problem, ForwardPlan& plan) {
  Workspace parts;
  parts.reserve(plan.screens ? screen_bytes(problem) : 0);
  plan.convolved_at = parts.reserve(plan.convolves ? plan.convolved.bytes(problem) : 0);
  if (plan.convolved.values == Convolved::Values::kUntouched) {
    const size_t channels = static_cast<size_t>(problem.value_heads) * problem.value_dim;
    plan.value_filters_at = parts.reserve(sizeof(float) * fused::kFilterRows * channels);
    plan.value_histories_at =
        parts.reserve(sizeof(float) * fused::kHistoryRows * channels * problem.sequences);
    if (problem.variant == Variant::kScalar) {
      plan.gates_at =
          parts.reserve(2 * sizeof(float) * problem.batch * problem.tokens * problem.value_heads);
    }
  }
  plan.recurrence_at = parts.used();
  plan.workspace_bytes = parts.used() + plan.recurrence.workspace_bytes;
}

}  // namespace

size_t screen_bytes(const Problem& problem) {
  return Workspace::aligned(sizeof(SequenceEntry) * problem.sequences);
}

Status plan_forward(const Problem& problem, const Chip& chip, deltarule_algorithm algorithm,
                    ForwardPlan& plan) {
  plan = {};
  const Serving& serving = problem.serving;
  plan.convolved = for_prefill(problem, Convolved::Values::kInOutput);
  const Problem recurrence = without_layer(problem, plan.convolved);
  if (serving.logs_or_branches()) {
    DELTARULE_TRY(plan_drafts(recurrence, chip, algorithm, plan));
  } else {
    DELTARULE_TRY(plan_cuda(recurrence, chip, algorithm, plan.recurrence));
  }
  plan.flushes_log = plan.flushes_log || serving.log.only_flushes;
  plan_layer_and_decode(problem, chip, plan);
  // A block of a decode kernel can compare its sequence with only so many others.
  const bool too_many = problem.cu_seqlens.present() && problem.sequences > kMostComparedSequences;
  plan.screens = plan.flushes_log || too_many || (is_chunked(plan) && problem.has_indices());
  lay_out_workspace(problem, plan);
  return {};
}

bool is_chunked(const ForwardPlan& plan) { return plan.recurrence.kernel != CudaKernel::kStep; }

bool scheduler_screens(const Problem& problem, const ForwardPlan& plan) {
  return plan.screens && !plan.flushes_log && !plan.convolves &&
         problem.sequences <= kScreeningThreads && plan.recurrence.kernel == CudaKernel::kFused &&
         plan.recurrence.fused.scheduled;
}

int64_t longest_decode(const ForwardPlan& plan) {
  return is_chunked(plan) ? plan.recurrence.stepped_length : INT64_MAX;
}

const char* kernel_name(const ForwardPlan& plan) {
  if (is_chunked(plan)) {
    const bool has_layer = plan.convolved.values == Convolved::Values::kUntouched;
    return has_layer ? "sm90_layer" : kernel_name(plan.recurrence);
  }
  if (plan.decode == DecodeKernel::kHeads) {
    return "cuda_drafts";
  }
  return plan.decode == DecodeKernel::kDirectLayer ? "cuda_layer" : kernel_name(plan.recurrence);
}

}  // namespace deltarule::detail
