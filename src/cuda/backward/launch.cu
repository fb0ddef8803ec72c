// The backward is three passes: prepare each chunk, scan each sequence both ways, and then form
// each chunk's gradients. No sum uses atomics, so every run gives the same bits. A layer's norm
// comes before them, and its convolution after.
#include <functional>
#include <utility>

#include "cuda/backward/common/sum_parts.hpp"
#include "cuda/backward/common/work.cuh"
#include "cuda/backward/launch.hpp"
#include "cuda/backward/layer/passes.hpp"
#include "cuda/layer/backend.hpp"
#include "cuda/screen/screen.hpp"

namespace deltarule::detail::gpu::backward {
namespace {

Status launch_gradients(const Work& work, const Queue& queue) {
  if (!work.plan.per_channel) {
    return kHasSm90 && work.plan.wgmma ? sm90::launch_scalar_gradients(work, queue)
                                       : sm80::launch_scalar_gradients(work, queue);
  }
  if (kHasSm90 && work.plan.wgmma) {
    DELTARULE_TRY(sm90::launch_channel_gradients(work, queue));
    return work.problem.w.present() ? sm90::launch_write_gate_gradients(work, queue) : Status{};
  }
  return sm80::launch_channel_gradients(work, queue);
}

// Launches a kernel that writes dO, and is told whether the next one will run beside it. It waits
// for memory, and preparing does not, so the two share the chip well.
using FinishDOut = std::function<Status(bool)>;

Status launch_passes(const Round& round, const Rounds& rounds, const FinishDOut& finish_d_out,
                     const Queue& queue) {
  const auto& [problem, gradients] = round;
  Work work{problem, gradients, {}};
  work.plan.borrows_gradients = rounds.count == 1;
  DELTARULE_TRY(make_plan(problem, gradients, queue.chip, rounds.passes, work.plan));
  const bool per_channel = work.plan.per_channel;
  const bool has_chunks = work.plan.chunk_slots > 0;
  if (problem.cu_seqlens.present()) {
    DELTARULE_TRY(launch_list_chunks(work, queue));
  }
  if (finish_d_out) {
    const Plan& plan = work.plan;
    work.prepares_early = queue.chip.overlaps_launches && has_chunks && !plan.query.is_copy &&
                          !plan.key.is_copy && !plan.value.is_copy && !plan.d_out.is_copy;
    DELTARULE_TRY(finish_d_out(work.prepares_early));
  }
  if (has_chunks) {
    DELTARULE_TRY(launch_copy_inputs(work, queue));
    DELTARULE_TRY(per_channel ? launch_prepare_channels(work, queue)
                              : launch_prepare_scalar(work, queue));
  }
  if (problem.sequences > 0) {
    DELTARULE_TRY(kHasSm90 && work.plan.wgmma ? sm90::launch_scan(work, queue)
                                              : sm80::launch_scan(work, queue));
  }
  if (!gradients.needs_states()) {
    return {};
  }
  if (has_chunks) {
    DELTARULE_TRY(launch_gradients(work, queue));
  }
  return launch_sum_gates(work, queue);
}

// From parts that are [term, head, channel].
PartSum parameter_sum(const Problem& problem, const ParameterView& gradient, const float* parts,
                      int64_t terms) {
  const int32_t channels = parameter_channels(problem, gradient);
  return {parts,
          terms,
          int64_t{problem.g.heads} * channels,
          channels,
          {.data = const_cast<void*>(gradient.data),
           .channel_stride = gradient.channel_stride,
           .column_stride = gradient.head_stride,
           .columns = problem.g.heads,
           .dtype = gradient.dtype}};
}

Status launch_rounds(const Problem& problem, const Gradients& gradients, const Rounds& rounds,
                     FinishDOut finish_d_out, const Queue& queue) {
  for (int64_t number = 0; number < rounds.count; ++number) {
    DELTARULE_TRY(launch_passes(round_of(problem, gradients, rounds, number), rounds,
                                std::exchange(finish_d_out, {}), queue));
  }
  if (rounds.count == 1) {
    return {};
  }
  return launch_sum_parts(
      problem,
      {parameter_sum(problem, gradients.a_log, rounds.parameter_parts[0], rounds.count),
       parameter_sum(problem, gradients.dt_bias, rounds.parameter_parts[1], rounds.count)},
      queue);
}

Status launch_weight_sums(const Problem& problem, const Gradients& gradients,
                          const LayerGradients& layer, const LayerPlan& plan, const Queue& queue) {
  const auto gate_sum = [&](const ParameterView& gradient, const float* parts) {
    const int64_t quads = gradient.channel_stride == 0 ? ceil_div(problem.key_dim, kQuad) : 1;
    return plan.reaches_gate
               ? parameter_sum(problem, gradient, parts, quads * plan.stages.gate_runs.count)
               : PartSum{};
  };
  const int32_t channels = problem.serving.convolution.channels;
  const auto filter_sum = [&](int64_t first_row, const ChannelView& target) {
    return PartSum{plan.filter_parts + first_row * channels, plan.gradient_runs.count,
                   int64_t{kFilterSums} * channels, channels, target};
  };
  const PartSum norm_sum{plan.norm_parts, plan.stages.norm_runs.blocks(), problem.value_dim,
                         problem.value_dim, layer.norm_weight};
  constexpr int32_t kBiasRow = kFilterSums - 1;
  return launch_sum_parts(problem,
                          {norm_sum, gate_sum(gradients.a_log, plan.gate_parts.rates),
                           gate_sum(gradients.dt_bias, plan.gate_parts.biases),
                           filter_sum(kBiasRow - layer.conv_weight.columns, layer.conv_weight),
                           filter_sum(kBiasRow, layer.conv_bias)},
                          queue);
}

// The forward's stages up to the recurrence, and if it `recurs`, that too.
Status launch_stages(const Problem& problem, const LayerStages& stages, bool recurs, Queue queue) {
  Problem recurrence = forward_recurrence(stages, queue.workspace);
  recurrence.alarm = problem.alarm;
  recurrence.screened = problem.screened;
  queue.workspace = static_cast<std::byte*>(queue.workspace) + stages.fine_key_bytes;
  if (stages.activates_gate) {
    DELTARULE_TRY(launch_activate_gates(problem, stages, queue));
  }
  const Saves saves = stages.fine_key_bytes > 0 ? saves_of(stages) : Saves{};
  DELTARULE_TRY(launch_convolution(problem, recurrence, saves, true, queue));
  queue.chip.overlaps_launches = false;  // a prefill that starts beside it is slower throughout
  return recurs ? launch_forward(recurrence, stages.forward, queue) : Status{};
}

Status launch_layer(const Problem& problem, const Gradients& gradients, const LayerGradients& layer,
                    void* saved, Queue queue) {
  LayerPlan plan;
  DELTARULE_TRY(plan_layer(problem, gradients, layer, saved, queue.chip, queue.workspace, plan));
  queue.workspace = plan.recurrence_workspace;
  if (plan.repeats_forward) {
    DELTARULE_TRY(launch_stages(problem, plan.stages, plan.recurs, queue));
  }
  FinishDOut through_norm;
  if (problem.serving.norm.present()) {
    through_norm = [&](bool shares_chip) {
      return launch_norm_gradients(problem, gradients, layer, plan, shares_chip, queue);
    };
  }
  if (plan.reaches_recurrence && problem.value_heads > 0) {
    DELTARULE_TRY(launch_rounds(plan.stages.recurrence, plan.recurrence_gradients, plan.rounds,
                                through_norm, queue));
  } else if (through_norm) {
    DELTARULE_TRY(through_norm(false));
  }
  if (plan.reaches_gate) {
    DELTARULE_TRY(launch_gate_gradients(problem, gradients, plan, queue));
  }
  if (plan.reaches_convolution) {
    DELTARULE_TRY(launch_convolution_gradients(problem, gradients, layer, plan, queue));
  }
  return launch_weight_sums(problem, gradients, layer, plan, queue);
}

// Its table takes the start of the workspace. A decode kernel beside a prefill waits for nothing,
// so this must if one may follow.
Status screen(Problem& problem, bool may_precede_decode, Queue& queue) {
  if (problem.has_indices()) {
    DELTARULE_TRY(
        launch_screen(problem, may_precede_decode ? Overlap::kNone : Overlap::kPrior, queue));
    problem.screened = static_cast<const SequenceEntry*>(queue.workspace);
    queue.workspace = static_cast<std::byte*>(queue.workspace) + screen_bytes(problem);
  }
  return {};
}

}  // namespace

Status launch_backward(Problem problem, const Gradients& gradients, const LayerGradients& layer,
                       void* saved, Queue queue) {
  DELTARULE_TRY(screen(problem, problem.serving.has_layer() && saved == nullptr, queue));
  if (problem.serving.has_layer()) {
    DELTARULE_TRY(launch_layer(problem, gradients, layer, saved, queue));
  } else {
    Rounds rounds;
    DELTARULE_TRY(plan_rounds(problem, gradients, queue.chip, queue.workspace, rounds));
    DELTARULE_TRY(launch_rounds(problem, gradients, rounds, {}, queue));
  }
  if (!problem.has_indices()) {
    return {};
  }
  // The norm's gate has w's shape, and takes its place if that is free.
  Gradients filled = gradients;
  if (layer.norm_gate.present()) {
    if (gradients.w.present()) {
      DELTARULE_TRY(launch_gradient_fill(problem, std::exchange(filled, {}), queue));
    }
    filled.w = layer.norm_gate;
  }
  return launch_gradient_fill(problem, filled, queue);
}

Status launch_saving_forward(Problem problem, const LayerStages& stages, Queue queue) {
  if (stages.is_fused) {
    DELTARULE_TRY(screen(problem, false, queue));
    return launch_forward(problem, stages.forward, queue);
  }
  // The rows that no sequence takes are filled where the norm reads them.
  const TokenView out = std::exchange(problem.out, stages.recurrence.out);
  DELTARULE_TRY(screen(problem, true, queue));
  problem.out = out;
  DELTARULE_TRY(launch_stages(problem, stages, true, queue));
  return problem.serving.norm.present() ? launch_gated_norm(problem, stages.recurrence.out, queue)
                                        : Status{};
}

}  // namespace deltarule::detail::gpu::backward
