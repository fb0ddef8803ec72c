#include "api/dispatch.hpp"

#include <memory>

#include "api/gpu_call.hpp"
#include "api/screen.hpp"
#include "core/stages.hpp"
#include "cpu/serving/backend.hpp"
#include "reference/forward.hpp"

namespace deltarule::detail {
namespace {

// The sequences whose tokens no log takes.
Problem unlogged(const Problem& problem) {
  const LogView& log = problem.serving.log;
  return longer_than(problem, log.takes_tokens() ? log.capacity : -1);
}

Status run_recurrence_on_cpu(const Problem& problem, const Route& route,
                             const deltarule_context& context) {
  const Serving& serving = problem.serving;
  const Problem rest = unlogged(problem);
  if (serving.logs_or_branches() || serving.resumes_token_state) {
    cpu::run_drafts(problem, route.cpu.isa, context);
    if (!may_outgrow_log(problem)) {
      return {};
    }
  }
  return route.plan.algorithm == DELTARULE_ALGORITHM_REFERENCE
             ? reference::forward(rest, context)
             : cpu::forward(rest, route.cpu, context);
}

Status run_stages_on_cpu(const Problem& problem, const Route& route,
                         const deltarule_context& context) {
  if (problem.serving.log.only_flushes || may_outgrow_log(problem)) {
    cpu::flush_log(unlogged(problem), route.cpu.isa, context);
  }
  if (!problem.serving.has_layer()) {
    return run_recurrence_on_cpu(problem, route, context);
  }
  Convolved convolved{.dtype = DELTARULE_F32,
                      .values = has_short_layer(problem) ? Convolved::Values::kInBuffer
                                                         : Convolved::Values::kInOutput};
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(convolved.bytes(problem));
  convolved.buffer = buffer.get();
  const Problem recurrence = without_layer(problem, convolved);
  if (problem.serving.convolution.present()) {
    cpu::run_convolution(problem, recurrence, route.cpu.isa, context);
  }
  DELTARULE_TRY(run_recurrence_on_cpu(recurrence, route, context));
  if (problem.serving.norm.present()) {
    cpu::run_gated_norm(problem, route.cpu.isa, context);
  }
  return {};
}

}  // namespace

Status choose_route(const Problem& problem, deltarule_algorithm algorithm,
                    const deltarule_context& context, Route& route) {
  const auto isa = static_cast<deltarule_isa>(context.isa);
  const bool by_reference = algorithm == DELTARULE_ALGORITHM_REFERENCE;
  if (context.device == DELTARULE_CUDA) {
    DELTARULE_TRY(select_chip(context, route.chip));
    DELTARULE_TRY(plan_forward(problem, route.chip, algorithm, route.cuda));
    route.plan.algorithm =
        is_chunked(route.cuda) ? DELTARULE_ALGORITHM_CHUNKED : DELTARULE_ALGORITHM_RECURRENT;
    route.plan.workspace_bytes = padded_workspace(route.cuda.workspace_bytes);
    route.plan.kernel = kernel_name(route.cuda);
    return {};
  }
  DELTARULE_TRY(
      cpu::choose(problem, by_reference ? DELTARULE_ALGORITHM_AUTO : algorithm, isa, route.cpu));
  route.plan.algorithm = by_reference ? algorithm : route.cpu.algorithm;
  route.plan.kernel = by_reference ? "reference" : route.cpu.name;
  return {};
}

Status run_route(const Problem& problem, const Route& route, const deltarule_context& context,
                 const Regions& regions) {
  DELTARULE_TRY(regions.check_not_null());
  const bool has_rows = problem.batch > 0 && problem.tokens > 0;
  if (problem.value_heads == 0 || (problem.sequences == 0 && !has_rows)) {
    return {};
  }
  if (context.device == DELTARULE_CUDA) {
    return run_on_gpu(problem, context, route.chip, route.cuda.workspace_bytes, regions,
                      [&](const Problem& watched, const auto& queue) {
                        return launch_forward(watched, route.cuda, queue);
                      });
  }
  const HostScreen screen(problem);
  DELTARULE_TRY(screen.check());
  DELTARULE_TRY(run_stages_on_cpu(screen.problem(), route, context));
  screen.fill_results();
  return {};
}

}  // namespace deltarule::detail
