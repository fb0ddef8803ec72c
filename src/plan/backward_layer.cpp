#include "plan/backward_layer.hpp"

#include <algorithm>
#include <utility>

#include "plan/alignment.hpp"
#include "plan/workspace.hpp"

namespace deltarule::detail::gpu::backward {
namespace {

constexpr int64_t kSharingNormBlocks = 2;  // on a multiprocessor
constexpr int64_t kFewestRunRows = 16;
constexpr int64_t kMostRunRows = 4096;  // whose terms one thread can sum within fp32's bound

RowRuns cut_rows(const Problem& problem, const Chip& chip, int64_t threads, int resident_blocks) {
  const int64_t all = problem.batch * problem.tokens;
  const int64_t column_blocks = std::max<int64_t>(ceil_div<int64_t>(threads, kLayerThreads), 1);
  const int64_t fitting =
      std::max<int64_t>(int64_t{chip.multiprocessors} * resident_blocks / column_blocks, 1);
  const int64_t rows = std::clamp(ceil_div(all, fitting), kFewestRunRows, kMostRunRows);
  return {static_cast<int32_t>(column_blocks), static_cast<int32_t>(ceil_div(all, rows)),
          static_cast<int32_t>(rows)};
}

int64_t convolution_threads(const Problem& problem) {
  return int64_t{2} * problem.qk_heads * ceil_div(problem.key_dim, kQuad) +
         int64_t{problem.value_heads} * ceil_div(problem.value_dim, kQuad);
}

// Only bf16's bound has room for the rounding of the log decays.
bool activates_gate(const Problem& problem) {
  return problem.g.per_channel && problem.gate_activation != DELTARULE_GATE_LOG_DECAY &&
         problem.q.dtype == DELTARULE_BF16 && problem.value_heads > 0;
}

// As in inference, but whatever the alignment, which may change between forward and backward.
bool suits_unit_keys(const Problem& problem) {
  return problem.serving.convolution.present() && problem.l2_norm &&
         element_bytes(problem.q.dtype) == 2 && problem.key_dim == kWarpChannels &&
         problem.value_dim % kQuad == 0;
}

// Scalar gates' kernels multiply the saved q and k as they lie, beside operands that need bf16's
// range. The gradients' bounds have room for that rounding, but the output's have none.
bool saves_coarse_keys(const Problem& problem) {
  return suits_unit_keys(problem) && problem.variant == Variant::kScalar &&
         problem.q.dtype == DELTARULE_BF16;
}

LayerStages saved_stages(const Problem& problem, void* saved) {
  LayerStages stages;
  Problem& recurrence = stages.recurrence = problem;
  const int32_t dtype = problem.q.dtype;
  DenseRows rows(problem, saved);
  if (problem.serving.convolution.present()) {
    const bool is_fine = suits_unit_keys(problem) && !saves_coarse_keys(problem);
    // In bf16, a key is not quite a unit vector, which a beta near 2 would make unstable.
    stages.has_unit_keys = is_fine || (saves_coarse_keys(problem) &&
                                       problem.beta_activation == DELTARULE_BETA_SIGMOID);
    recurrence.q = rows.take(problem.q, problem.key_dim, is_fine ? DELTARULE_F16 : dtype);
    recurrence.k = rows.take(problem.k, problem.key_dim, recurrence.q.dtype);
    recurrence.v = rows.take(problem.v, problem.value_dim, dtype);
    recurrence.l2_norm = problem.l2_norm && !stages.has_unit_keys;
  }
  if (problem.serving.norm.present()) {
    recurrence.out = rows.take(problem.v, problem.value_dim, dtype);
  }
  if (activates_gate(problem)) {
    stages.activates_gate = true;
    recurrence.g = rows.take(problem.g, problem.key_dim, dtype);
    recurrence.gate_activation = DELTARULE_GATE_LOG_DECAY;
    recurrence.gate_cap = Problem{}.gate_cap;
    recurrence.a_log = recurrence.dt_bias = {};
  }
  recurrence.serving.convolution = {};
  recurrence.serving.norm = {};
  stages.saved_bytes = problem.value_heads == 0 ? 0 : rows.bytes();
  return stages;
}

LayerStages stages_of(const Problem& problem, void* saved, const Chip& chip) {
  LayerStages stages = saved_stages(problem, saved);
  stages.gate_runs = cut_rows(
      problem, chip, int64_t{problem.g.heads} * ceil_div(problem.key_dim, kQuad), kGateBlocks);
  stages.norm_runs = cut_rows(problem, chip, int64_t{32} * problem.value_heads, kNormBlocks);
  return stages;
}

Status plan_recurrence(const Problem& problem, const Chip& chip, deltarule_algorithm algorithm,
                       LayerStages& stages) {
  if (saves_coarse_keys(problem)) {
    const Convolved fine{.dtype = DELTARULE_F16, .values = Convolved::Values::kUntouched};
    stages.fine_key_bytes = Workspace::aligned(fine.bytes(problem));
  }
  Problem unscreened = forward_recurrence(stages, nullptr);  // as when the workspace is sized
  unscreened.screened = nullptr;
  DELTARULE_TRY(plan_forward(unscreened, chip, algorithm, stages.forward));
  stages.forward.screens = false;  // the layer has done that
  return {};
}

// Hopper's kernel for the whole layer can save as it goes, but the decode kernel beside it cannot.
bool plan_fused(const Problem& problem, const Chip& chip, deltarule_algorithm algorithm,
                LayerStages& stages) {
  const Saves saves = saves_of(stages);
  ForwardPlan plan;
  const bool may_chunk =
      algorithm == DELTARULE_ALGORITHM_AUTO || algorithm == DELTARULE_ALGORITHM_CHUNKED;
  if (!may_chunk || !saves_coarse_keys(problem) || !loads_as_tiles(saves.v) ||
      !std::in_range<int32_t>(saves.v.batch_stride) ||
      !plan_forward(problem, chip, DELTARULE_ALGORITHM_CHUNKED, plan).ok() ||
      plan.convolved.values != Convolved::Values::kUntouched) {
    return false;
  }
  plan.saves = saves;
  plan.screens = false;
  stages.forward = plan;
  return stages.is_fused = true;
}

// The gradients between the stages. fp16 has too little range for them.
void place_gradients(const Problem& problem, const Gradients& gradients, LayerPlan& plan,
                     Workspace& workspace) {
  const int32_t dtype = problem.q.dtype == DELTARULE_BF16 ? DELTARULE_BF16 : DELTARULE_F32;
  const auto take = [&](const TokenView& like, int32_t channels) {
    return workspace.take_rows(problem, like, channels, dtype);
  };
  Gradients& inner = plan.recurrence_gradients = gradients;
  if (plan.reaches_convolution) {
    inner.q = take(problem.q, problem.key_dim);
    inner.k = take(problem.k, problem.key_dim);
    inner.v = take(problem.v, problem.value_dim);
  }
  if (plan.reaches_gate) {
    inner.g = gradients.g.dtype == dtype ? gradients.g : take(problem.g, problem.key_dim);
    inner.a_log = inner.dt_bias = {};
    const int64_t terms = int64_t{plan.stages.gate_runs.count} * problem.g.heads;
    plan.gate_parts = {workspace.take_floats(terms * ceil_div(problem.key_dim, kQuad)),
                       workspace.take_floats(terms * problem.key_dim)};
  }
  plan.reaches_recurrence = inner.needs_states() || inner.initial_state.present();
  if (problem.serving.norm.present()) {
    // v's gradient is written only after this one's last use.
    const bool borrows =
        plan.reaches_convolution && gradients.v.dtype == dtype && loads_as_tiles(gradients.v);
    inner.out = borrows ? gradients.v : take(problem.v, problem.value_dim);
  }
}

}  // namespace

Problem forward_recurrence(const LayerStages& stages, void* workspace) {
  Problem recurrence = stages.recurrence;
  if (stages.fine_key_bytes > 0) {
    DenseRows rows(recurrence, workspace);
    recurrence.q = rows.take(recurrence.q, recurrence.key_dim, DELTARULE_F16);
    recurrence.k = rows.take(recurrence.k, recurrence.key_dim, DELTARULE_F16);
    recurrence.l2_norm = false;
  }
  return recurrence;
}

Saves saves_of(const LayerStages& stages) {
  const Problem& saved = stages.recurrence;
  return {saved.q, saved.k, saved.v, saved.out, stages.has_unit_keys};
}

int64_t saved_elements(const Problem& problem) {
  return static_cast<int64_t>(saved_stages(problem, nullptr).saved_bytes) /
         element_bytes(problem.q.dtype);
}

Status plan_saving_forward(const Problem& problem, void* saved, const Chip& chip,
                           deltarule_algorithm algorithm, LayerStages& stages) {
  stages = stages_of(problem, saved, chip);
  return plan_fused(problem, chip, algorithm, stages)
             ? Status{}
             : plan_recurrence(problem, chip, algorithm, stages);
}

Status plan_layer(const Problem& problem, const Gradients& gradients, const LayerGradients& layer,
                  void* saved, const Chip& chip, void* workspace, LayerPlan& plan) {
  const Serving& serving = problem.serving;
  Workspace parts(workspace);
  if (saved == nullptr) {
    saved = parts.take(saved_elements(problem), problem.q.dtype);
    plan.repeats_forward = true;
    plan.recurs = serving.norm.present() && problem.batch * problem.tokens > 0 &&
                  problem.sequences > 0 && problem.value_heads > 0;
  }
  LayerStages& stages = plan.stages = stages_of(problem, saved, chip);
  if (plan.recurs) {
    DELTARULE_TRY(plan_recurrence(problem, chip, DELTARULE_ALGORITHM_AUTO, stages));
  }
  plan.reaches_convolution =
      serving.convolution.present() &&
      (gradients.q.present() || gradients.k.present() || gradients.v.present() ||
       layer.conv_weight.present() || layer.conv_bias.present() || layer.history.present());
  plan.reaches_gate =
      stages.activates_gate && (gradients.g.present() || gradients.wants_parameters());
  place_gradients(problem, gradients, plan, parts);

  plan.sharing_norm_blocks = kSharingNormBlocks * chip.multiprocessors;
  plan.gradient_runs =
      cut_rows(problem, chip, convolution_threads(problem), kConvolutionGradientBlocks);
  plan.filter_parts = parts.take_floats(int64_t{plan.gradient_runs.count} * kFilterSums *
                                        serving.convolution.channels);
  plan.norm_parts = parts.take_floats(stages.norm_runs.blocks() * problem.value_dim);
  plan.recurrence_workspace = parts.rest();
  DELTARULE_TRY(plan_rounds(stages.recurrence, plan.recurrence_gradients, chip,
                            plan.recurrence_workspace, plan.rounds));
  plan.workspace_bytes =
      parts.used() + std::max(plan.rounds.workspace_bytes, stages.forward_bytes());
  return {};
}

}  // namespace deltarule::detail::gpu::backward
