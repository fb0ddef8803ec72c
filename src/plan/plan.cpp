#include "plan/plan.hpp"

#include "core/stages.hpp"

namespace deltarule::detail {
namespace {

// Up to this mean length, stepping through the tokens beats filling a 64-token chunk.
constexpr int64_t kLongestSteppedSequence = 8;
constexpr int64_t kLongestSteppedFp32Sequence = 16;  // its chunks take three products for one

// Lengths depend on the rest of the batch, so invariant mode does not look at them.
bool prefers_steps(const Problem& problem) {
  const bool may_hide_a_prompt =
      problem.cu_seqlens.present() && problem.tokens - problem.sequences > kLongestHiddenPrompt;
  const int64_t longest =
      problem.q.dtype == DELTARULE_F32 ? kLongestSteppedFp32Sequence : kLongestSteppedSequence;
  return !problem.invariant && !may_hide_a_prompt &&
         problem.batch * problem.tokens <= longest * problem.sequences;
}

// The step kernel is faster on the short sequences of a batch, and keeps fp32's precision where the
// few terms of an output cancel.
bool may_mix_in_decodes(const Problem& problem) {
  return !problem.invariant && problem.cu_seqlens.present() && problem.sequences > 1;
}

bool has_no_tokens(const Problem& problem) {
  return problem.tokens == 0 || problem.sequences == 0 || problem.value_heads == 0;
}

}  // namespace

bool plan_chunked(const Problem& problem, const Chip& chip, deltarule_isa isa, CudaPlan& plan) {
  const bool hopper = isa != DELTARULE_ISA_SM80 && chip.capability == 90;
  if (hopper && sm90_accepts(problem, chip) &&
      !(sm90_pads_too_much(problem, chip) && sm80_accepts(problem, chip))) {
    plan.kernel = CudaKernel::kSm90Chunked;
    plan.sm90 = plan_sm90(problem, chip);
    plan.workspace_bytes = plan.sm90.workspace_bytes;
    plan.stepped_length = problem.stepped_length;
    return true;
  }
  if (sm80_accepts(problem, chip)) {
    plan.kernel = CudaKernel::kSm80Chunked;
    plan.sm80 = plan_sm80(problem, chip, hopper);
    plan.workspace_bytes = plan.sm80.workspace_bytes;
    plan.stepped_length = problem.stepped_length;
    return true;
  }
  return false;
}

Status plan_cuda(const Problem& problem, const Chip& chip, deltarule_algorithm algorithm,
                 deltarule_isa isa, CudaPlan& plan) {
  plan = {};
  if (algorithm == DELTARULE_ALGORITHM_REFERENCE) {
    return {DELTARULE_UNSUPPORTED,
            "algorithm: expected auto, recurrent or chunked on a GPU, got reference"};
  }
  if (algorithm == DELTARULE_ALGORITHM_RECURRENT || has_no_tokens(problem)) {
    return {};
  }
  const bool needs_steps = problem.token_states.present();
  if (algorithm == DELTARULE_ALGORITHM_AUTO) {
    if (!needs_steps && !prefers_steps(problem)) {
      const int64_t stepped = may_mix_in_decodes(problem) ? kLongestSteppedSequence : -1;
      plan_chunked(longer_than(problem, stepped), chip, isa, plan);
    }
    return {};
  }
  if (needs_steps) {
    return {DELTARULE_UNSUPPORTED,
            "algorithm: expected auto or recurrent with token_states, got chunked"};
  }
  if (!plan_chunked(problem, chip, isa, plan)) {
    return {DELTARULE_UNSUPPORTED,
            "algorithm: expected auto or recurrent, since no chunked kernel takes these arguments "
            "on this GPU, got chunked"};
  }
  return {};
}

const char* kernel_name(const CudaPlan& plan) {
  if (plan.kernel == CudaKernel::kStep) {
    return "cuda_step";
  }
  if (plan.kernel == CudaKernel::kSm90Chunked) {
    return "sm90_chunked";
  }
  return plan.sm80.scan.wgmma ? "sm90_scan" : "sm80_chunked";
}

}  // namespace deltarule::detail
