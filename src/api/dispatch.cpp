#include "api/dispatch.hpp"

#include "api/gpu_call.hpp"
#include "reference/forward.hpp"

namespace deltarule::detail {

Status choose_route(const Problem& problem, deltarule_algorithm algorithm,
                    const deltarule_context& context, Route& route) {
  const auto isa = static_cast<deltarule_isa>(context.isa);
  if (context.device == DELTARULE_CUDA) {
    DELTARULE_TRY(select_chip(context, route.chip));
    DELTARULE_TRY(plan_cuda(problem, route.chip, algorithm, isa, route.cuda));
    const bool steps = route.cuda.kernel == CudaKernel::kStep;
    route.plan.algorithm = steps ? DELTARULE_ALGORITHM_RECURRENT : DELTARULE_ALGORITHM_CHUNKED;
    route.plan.workspace_bytes = padded_workspace(route.cuda.workspace_bytes);
    route.plan.kernel = kernel_name(route.cuda);
  } else if (algorithm == DELTARULE_ALGORITHM_REFERENCE) {
    route.plan.algorithm = algorithm;
    route.plan.kernel = "reference";
  } else {
    DELTARULE_TRY(cpu::choose(problem, algorithm, isa, route.cpu));
    route.plan.algorithm = route.cpu.algorithm;
    route.plan.kernel = route.cpu.name;
  }
  return {};
}

Status run_route(const Problem& problem, const Route& route, const deltarule_context& context,
                 const Regions& regions) {
  DELTARULE_TRY(regions.check_not_null());
  const bool has_rows = problem.batch > 0 && problem.tokens > 0;
  if (problem.value_heads == 0 || (problem.sequences == 0 && !has_rows)) {
    return {};
  }
  if (context.device == DELTARULE_CPU) {
    return run_on_cpu(problem, route, context);
  }
  return run_on_gpu(context, route.chip, route.cuda.workspace_bytes, regions,
                    [&](const auto& queue) { return launch_on_gpu(problem, route.cuda, queue); });
}

Status run_on_cpu(const Problem& problem, const Route& route, const deltarule_context& context) {
  if (route.plan.algorithm == DELTARULE_ALGORITHM_REFERENCE) {
    return reference::forward(problem, context);
  }
  return cpu::forward(problem, route.cpu, context);
}

#if DELTARULE_WITH_CUDA
Status launch_on_gpu(const Problem& problem, const CudaPlan& plan, const gpu::Queue& queue) {
  if (plan.kernel == CudaKernel::kStep) {
    return gpu::launch_step(problem, queue);
  }
  Problem prompts = problem;
  prompts.stepped_length = plan.stepped_length;
  DELTARULE_TRY(plan.kernel == CudaKernel::kFused
                    ? gpu::prefill::fused_sm90::launch_prefill(prompts, plan.fused, queue)
                    : gpu::prefill::two_pass::launch_prefill(prompts, plan.two_pass, queue));
  return plan.stepped_length < 0 ? Status{} : gpu::launch_step(problem, queue, plan.stepped_length);
}
#endif

}  // namespace deltarule::detail
