// Describes the tensors to TMA, and starts the passes that the plan calls for.
#include <algorithm>
#include <cmath>

#include "cuda/prefill/fused_sm90/arguments.cuh"
#include "cuda/runtime/tensor_map.hpp"
#include "plan/alignment.hpp"

namespace deltarule::detail::gpu::prefill::fused_sm90 {
namespace {

Status describe_tensors(TensorMaps& maps, const Problem& problem, const Saves& saves) {
  const auto describe = [&](CUtensorMap& map, const TokenView& view, int channels,
                            const char* name) {
    return describe_tiles(map, view, problem, channels, kChunk, name);
  };
  DELTARULE_TRY(describe(maps.q, problem.q, problem.key_dim, "q"));
  DELTARULE_TRY(describe(maps.k, problem.k, problem.key_dim, "k"));
  DELTARULE_TRY(describe(maps.v, problem.v, problem.value_dim, "v"));
  if (problem.variant != Variant::kScalar) {
    DELTARULE_TRY(describe(maps.gates, problem.g, problem.key_dim, "g"));
  }
  if (problem.variant == Variant::kChannelGates) {
    DELTARULE_TRY(describe(maps.erase, problem.beta, problem.key_dim, "beta"));
    DELTARULE_TRY(describe(maps.write, problem.w, problem.value_dim, "w"));
  }
  if (problem.serving.norm.present()) {
    DELTARULE_TRY(
        describe(maps.norm_gate, problem.serving.norm.gate, problem.value_dim, "norm_gate"));
  }
  const TokenView& stored = saves.v.present() ? saves.v : problem.out;
  return describe(maps.out, stored, problem.value_dim, "out");
}

StateView states_in(void* memory, int64_t slots, int32_t heads, int64_t keys, int64_t columns,
                    bool by_key) {
  return {.data = memory,
          .slots = slots,
          .slot_stride = heads * keys * columns,
          .head_stride = keys * columns,
          .key_stride = by_key ? columns : 1,
          .value_stride = by_key ? 1 : keys,
          .dtype = DELTARULE_F32};
}

Schedule schedule_in(void* workspace, const Plan& plan, const Problem& problem) {
  auto* bytes = static_cast<std::byte*>(workspace);
  return {
      .counts = static_cast<Counts*>(workspace),
      .segments = reinterpret_cast<Segment*>(bytes + plan.segments_at),
      .summaries = reinterpret_cast<Segment*>(bytes + plan.summaries_at),
      .splits = reinterpret_cast<Split*>(bytes + plan.splits_at),
      .ranges = reinterpret_cast<RangeStart*>(bytes + plan.ranges_at),
      .partials = reinterpret_cast<PartialState*>(bytes + plan.partials_at),
      .windows = plan.has_windows ? reinterpret_cast<Window*>(bytes + plan.windows_at) : nullptr,
      .doubts = reinterpret_cast<int32_t*>(bytes + plan.doubts_at),
      .boundaries = states_in(bytes + plan.boundaries_at, 2 * int64_t{plan.model.boundary_capacity},
                              problem.value_heads, kHeadDim, kHeadDim, true)};
}

Numbering numbering_of(const Problem& problem, const CostModel& model) {
  const auto worker = [](const PassCost& pass) { return Divisor(std::max(pass.worker_blocks, 1)); };
  return {.column_parts = {Divisor(column_parts(problem, 1)), Divisor(column_parts(problem, 2))},
          .worker_blocks = {worker(model.outputs[0]), worker(model.outputs[1])},
          .heads = Divisor(problem.value_heads),
          .key_head = HeadMap(problem.k),
          .decay_head = HeadMap(problem.g),
          .erase_head = HeadMap(problem.beta),
          .write_head = HeadMap(problem.w)};
}

// Pools are either the same or apart.
bool writes_initial_pool(const Problem& problem) {
  const void* initial = problem.initial_state.data;
  return problem.initial_state.present() &&
         (problem.final_state.data == initial || problem.checkpoints.data == initial);
}

template <Variant kVariant>
auto bf16_launcher(const Problem& problem) {
  if (problem.q.dtype != DELTARULE_BF16) {
    return problem.serving.has_layer() ? launch_pass<UnitKeys, kVariant, 2, true>
                                       : launch_pass<UnitKeys, kVariant>;
  }
  if constexpr (kVariant == Variant::kScalar) {
    return problem.l2_norm ? launch_pass<Bf16With<L2Norm::kAlways>, kVariant>
                           : launch_pass<Bf16With<L2Norm::kNever>, kVariant>;
  } else {
    return launch_pass<Inputs<Bf16>, kVariant>;
  }
}

auto launcher(const Problem& problem) {
  if (problem.variant == Variant::kChannelDecay) {
    return bf16_launcher<Variant::kChannelDecay>(problem);
  }
  if (problem.variant == Variant::kChannelGates) {
    return bf16_launcher<Variant::kChannelGates>(problem);
  }
  if (problem.v.dtype == DELTARULE_F16) {
    return has_few_keys(problem) ? launch_pass<Inputs<Half>, Variant::kScalar, 1>
                                 : launch_pass<Inputs<Half>, Variant::kScalar>;
  }
  return has_few_keys(problem) ? launch_pass<Inputs<Bf16>, Variant::kScalar, 1>
                               : bf16_launcher<Variant::kScalar>(problem);
}

int blocks_for(int64_t segments, const PassCost& pass, const CostModel& model) {
  return static_cast<int>(std::min<int64_t>(model.blocks, segments * pass.items_per_segment));
}

}  // namespace

Status launch_prefill(const Problem& problem, const Plan& plan, const FusedLayer& layer,
                      const Saves& saves, SequenceEntry* unwritten, const Queue& queue) {
  const CostModel& model = plan.model;
  Arguments arguments{.maps = {},
                      .problem = problem,
                      .schedule = {},
                      .numbering = numbering_of(problem, model),
                      .layer = layer,
                      .splits = queue.trace.splits,
                      .scale = static_cast<float>(problem.scale),
                      .scale_exponent = static_cast<float>(std::log2(problem.scale)),
                      .overlaps_prior = plan.overlaps_prior,
                      .lead_share = plan.lead_share,
                      .saved_values = saves.v,
                      .saved_outputs = saves.out};
  DELTARULE_TRY(describe_tensors(arguments.maps, problem, saves));
  if (plan.scheduled) {
    arguments.schedule = schedule_in(queue.workspace, plan, problem);
    DELTARULE_TRY(launch_schedule_batch(arguments, model, unwritten, queue));
  }
  if (plan.lead_share > 0 && writes_initial_pool(problem)) {
    arguments.starts_from_copy = true;
    arguments.overlaps_prior = false;  // or the copy's blocks scatter the clusters
    arguments.schedule.boundaries =
        states_in(queue.workspace, problem.sequences, problem.value_heads, problem.key_dim,
                  problem.value_dim, problem.initial_state.value_stride == 1);
    DELTARULE_TRY(launch_copy_initial_states(arguments, queue));
  }
  const auto launch_pass = launcher(problem);
  if (plan.has_windows) {
    DELTARULE_TRY(launch_find_windows(arguments, model, queue));
  }
  if (plan.may_split()) {
    arguments.pass = Pass::kSummaries;
    DELTARULE_TRY(
        launch_pass(arguments, blocks_for(model.boundary_capacity, model.summaries, model), queue));
    DELTARULE_TRY(launch_chain_segments(arguments, model, queue));
    arguments.pass = Pass::kOutputs;
  }
  const int64_t segments =
      (plan.lead_share > 0 ? 2 : 1) * problem.sequences + model.boundary_capacity;
  const auto launch_outputs = [&](int32_t halves, Condition condition) {
    arguments.halves = halves;
    arguments.state_run_bytes =
        state_run_bytes(problem, problem.initial_state, column_parts(problem, halves));
    arguments.condition = condition;
    return launch_pass(arguments, blocks_for(segments, model.outputs[halves - 1], model), queue);
  };
  if (const int32_t other = 3 - plan.likely_halves; plan.launches(other)) {
    DELTARULE_TRY(launch_outputs(other, Condition::kUnlikelyShape));
    DELTARULE_TRY(launch_outputs(plan.likely_halves, Condition::kLikelyShape));
  } else {
    DELTARULE_TRY(launch_outputs(plan.likely_halves, Condition::kNone));
  }
  if (!plan.has_windows) {
    return {};
  }
  arguments.pass = Pass::kReruns;
  arguments.condition = Condition::kDoubts;
  arguments.halves = 1;
  return launch_pass(arguments, blocks_for(1, model.summaries, model), queue);
}

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
