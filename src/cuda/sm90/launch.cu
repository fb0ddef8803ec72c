// Describes the tensors to the copy engine, and starts the passes that the plan calls for.
#include <algorithm>

#include "cuda/sm90/arguments.cuh"
#include "cuda/tensor_map.hpp"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::sm90 {
namespace {

Status describe_tensors(TensorMaps& maps, const Problem& problem) {
  const auto describe = [&](CUtensorMap& map, const TokenView& view, const char* name) {
    return gpu::describe_tiles(map, view, problem, kHeadDim, kChunk, name);
  };
  DELTARULE_TRY(describe(maps.q, problem.q, "q"));
  DELTARULE_TRY(describe(maps.k, problem.k, "k"));
  DELTARULE_TRY(describe(maps.v, problem.v, "v"));
  if (problem.variant == Variant::kChannelGates) {
    DELTARULE_TRY(describe(maps.erase, problem.beta, "beta"));
    DELTARULE_TRY(describe(maps.write, problem.w, "w"));
  }
  return describe(maps.out, problem.out, "out");
}

StateView states_in(void* memory, int64_t slots, bool by_key, const Problem& problem) {
  constexpr int64_t kStateSize = int64_t{kHeadDim} * kHeadDim;
  return {.data = memory,
          .slots = slots,
          .slot_stride = problem.value_heads * kStateSize,
          .head_stride = kStateSize,
          .key_stride = by_key ? kHeadDim : 1,
          .value_stride = by_key ? 1 : kHeadDim,
          .dtype = DELTARULE_F32};
}

Schedule schedule_in(void* workspace, const Sm90Plan& plan, const Problem& problem) {
  auto* bytes = static_cast<std::byte*>(workspace);
  return {.counts = static_cast<Sm90Counts*>(workspace),
          .segments = reinterpret_cast<Sm90Segment*>(bytes + plan.segments_at),
          .summaries = reinterpret_cast<Sm90Segment*>(bytes + plan.summaries_at),
          .splits = reinterpret_cast<Sm90Split*>(bytes + plan.splits_at),
          .boundaries = states_in(bytes + plan.boundaries_at,
                                  2 * int64_t{plan.model.boundary_capacity}, true, problem)};
}

// Pools are either the same or apart.
bool writes_initial_pool(const Problem& problem) {
  const void* initial = problem.initial_state.data;
  return problem.initial_state.present() &&
         (problem.final_state.data == initial || problem.checkpoints.data == initial);
}

template <typename Element>
auto scalar_launcher(int state_groups) {
  return state_groups == 1 ? launch_pass<Element, Variant::kScalar, 1>
                           : launch_pass<Element, Variant::kScalar, 2>;
}

auto launcher(const Problem& problem, int state_groups) {
  if (problem.variant == Variant::kChannelDecay) {
    return launch_pass<gpu::Bf16, Variant::kChannelDecay, 1>;
  }
  if (problem.variant == Variant::kChannelGates) {
    return launch_pass<gpu::Bf16, Variant::kChannelGates, 1>;
  }
  return problem.q.dtype == DELTARULE_BF16 ? scalar_launcher<gpu::Bf16>(state_groups)
                                           : scalar_launcher<gpu::Half>(state_groups);
}

int blocks_for(int64_t segments, const PassCost& pass, const CostModel& model) {
  return static_cast<int>(std::min<int64_t>(model.blocks, segments * pass.items_per_segment));
}

}  // namespace
}  // namespace deltarule::detail::sm90

namespace deltarule::detail::gpu {

Status launch_sm90(const Problem& problem, const Sm90Plan& plan, const Queue& queue) {
  using sm90::Pass;
  const sm90::CostModel& model = plan.model;
  sm90::Arguments arguments{
      .maps = {}, .problem = problem, .schedule = {}, .lead_share = plan.lead_share};
  DELTARULE_TRY(sm90::describe_tensors(arguments.maps, problem));
  if (plan.scheduled) {
    arguments.schedule = sm90::schedule_in(queue.workspace, plan, problem);
    DELTARULE_TRY(sm90::launch_scheduler(arguments, model, queue));
  }
  if (plan.lead_share > 0 && sm90::writes_initial_pool(problem)) {
    arguments.starts_from_copy = true;
    arguments.schedule.boundaries = sm90::states_in(
        queue.workspace, problem.sequences, problem.initial_state.value_stride == 1, problem);
    DELTARULE_TRY(sm90::launch_start_copies(arguments, queue));
  }
  if (plan.may_split()) {
    arguments.pass = Pass::kSummaries;
    DELTARULE_TRY(sm90::launcher(problem, plan.summary_state_groups)(
        arguments, sm90::blocks_for(model.boundary_capacity, model.summaries, model), queue));
    DELTARULE_TRY(sm90::launch_combine(arguments, model, queue));
    arguments.pass = Pass::kOutputs;
  }
  const int64_t segments =
      (plan.lead_share > 0 ? 2 : 1) * problem.sequences + model.boundary_capacity;
  for (const int groups : {1, 2}) {
    if (plan.launches(groups)) {
      DELTARULE_TRY(sm90::launcher(problem, groups)(
          arguments, sm90::blocks_for(segments, model.outputs[groups - 1], model), queue));
    }
  }
  return {};
}

}  // namespace deltarule::detail::gpu
