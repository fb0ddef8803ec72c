#include "plan/backward_layer.hpp"

#include <algorithm>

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

int64_t elements_of(const Problem& problem, const TokenView& view, int32_t channels) {
  return problem.value_heads == 0 ? 0 : problem.batch * problem.tokens * view.heads * channels;
}

// Dense rows with the heads of `like`.
TokenView dense_like(const Problem& problem, TokenView like, int32_t channels, void* data,
                     int32_t dtype) {
  like.data = data;
  like.dtype = dtype;
  like.head_stride = channels;
  like.token_stride = like.heads * like.head_stride;
  like.batch_stride = problem.tokens * like.token_stride;
  return like;
}

// Only bf16's bound has room for the rounding of the log decays.
bool activates_gate(const Problem& problem) {
  return problem.g.per_channel && problem.gate_activation != DELTARULE_GATE_LOG_DECAY &&
         problem.q.dtype == DELTARULE_BF16 && problem.value_heads > 0;
}

LayerStages stages_of(const Problem& problem, void* saved, const Chip& chip) {
  LayerStages stages;
  Problem& recurrence = stages.recurrence = problem;
  const auto take = [&](const TokenView& like, int32_t channels) {
    const TokenView view = dense_like(problem, like, channels, saved, problem.q.dtype);
    saved = bytes_after(saved, elements_of(problem, like, channels) * element_bytes(view.dtype));
    return view;
  };
  if (problem.serving.convolution.present()) {
    recurrence.q = take(problem.q, problem.key_dim);
    recurrence.k = take(problem.k, problem.key_dim);
    recurrence.v = take(problem.v, problem.value_dim);
    // A rounded key is not quite a unit vector, which a beta near 2 would make unstable.
    stages.has_unit_keys = problem.l2_norm && problem.key_dim == kWarpChannels &&
                           problem.beta_activation == DELTARULE_BETA_SIGMOID;
    recurrence.l2_norm = problem.l2_norm && !stages.has_unit_keys;
  }
  if (problem.serving.norm.present()) {
    recurrence.out = take(problem.v, problem.value_dim);
  }
  if (activates_gate(problem)) {
    stages.activates_gate = true;
    stages.gate_runs = cut_rows(
        problem, chip, int64_t{problem.g.heads} * ceil_div(problem.key_dim, kQuad), kGateBlocks);
    recurrence.g = take(problem.g, problem.key_dim);
    recurrence.gate_activation = DELTARULE_GATE_LOG_DECAY;
    recurrence.gate_cap = Problem{}.gate_cap;
    recurrence.a_log = recurrence.dt_bias = {};
  }
  recurrence.serving.convolution = {};
  recurrence.serving.norm = {};
  stages.convolution_runs =
      cut_rows(problem, chip, convolution_threads(problem), kConvolutionBlocks);
  stages.norm_runs = cut_rows(problem, chip, int64_t{32} * problem.value_heads, kNormBlocks);
  return stages;
}

// The gradients between the stages. fp16 has too little range for them.
void place_gradients(const Problem& problem, const Gradients& gradients, LayerPlan& plan,
                     Workspace& workspace) {
  const int32_t dtype = problem.q.dtype == DELTARULE_BF16 ? DELTARULE_BF16 : DELTARULE_F32;
  const auto take = [&](const TokenView& like, int32_t channels) {
    void* data = workspace.take(elements_of(problem, like, channels), dtype);
    return dense_like(problem, like, channels, data, dtype);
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

int64_t saved_elements(const Problem& problem) {
  return problem.batch * problem.tokens * problem.serving.convolution.channels +
         (problem.serving.norm.present() ? elements_of(problem, problem.v, problem.value_dim) : 0) +
         (activates_gate(problem) ? elements_of(problem, problem.g, problem.key_dim) : 0);
}

Status plan_saving_forward(const Problem& problem, void* saved, const Chip& chip,
                           deltarule_algorithm algorithm, LayerStages& stages) {
  stages = stages_of(problem, saved, chip);
  return plan_forward(stages.recurrence, chip, algorithm, stages.forward);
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
    Problem unscreened = stages.recurrence;  // as it was when the workspace was sized
    unscreened.screened = nullptr;
    DELTARULE_TRY(plan_forward(unscreened, chip, DELTARULE_ALGORITHM_AUTO, stages.forward));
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
      parts.used() + std::max(plan.rounds.workspace_bytes, stages.forward.workspace_bytes);
  return {};
}

}  // namespace deltarule::detail::gpu::backward
