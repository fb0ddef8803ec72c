// The entry points of a forward that saves work for its backward: check, plan, run.
#include "api/backward.hpp"
#include "api/boundary.hpp"
#include "api/forward.hpp"
#include "api/gpu_call.hpp"
#include "cuda/backward/launch.hpp"

namespace deltarule::detail {
namespace {

// Stays where it was checked, as a ForwardCall does.
class SavingCall {
 public:
  Status prepare(const deltarule_args* args, const deltarule_tensor* saved,
                 const deltarule_context* context) {
    DELTARULE_TRY(check(args, saved));
    DELTARULE_TRY(read_context(context, call_.context));
    const auto algorithm = static_cast<deltarule_algorithm>(call_.args.algorithm);
    const Problem& problem = call_.problem;
    Route& route = call_.route;
    if (!saves()) {
      return choose_route(problem, algorithm, call_.context, route);
    }
    DELTARULE_TRY(select_chip(call_.context, route.chip));
    DELTARULE_TRY(plan_saving_forward(problem, saved_.data, route.chip, algorithm, stages_));
    workspace_bytes_ =
        (problem.has_indices() ? screen_bytes(problem) : 0) + stages_.forward_bytes();
    route.plan.algorithm =
        is_chunked(stages_.forward) ? DELTARULE_ALGORITHM_CHUNKED : DELTARULE_ALGORITHM_RECURRENT;
    route.plan.workspace_bytes = padded_workspace(workspace_bytes_);
    route.plan.kernel = kernel_name(stages_.forward);
    return {};
  }

  [[nodiscard]] const deltarule_plan& plan() const { return call_.route.plan; }

  [[nodiscard]] Status run() const {
    if (!saves()) {
      return call_.run();
    }
    DELTARULE_TRY(call_.regions.check_not_null());
    return run_on_gpu(call_.problem, call_.context, call_.route.chip, workspace_bytes_,
                      call_.regions, [&](const Problem& watched, const auto& queue) {
                        return launch_saving_forward(watched, stages_, queue);
                      });
  }

 private:
  Status check(const deltarule_args* args, const deltarule_tensor* saved) {
    DELTARULE_TRY(call_.check(args));
    DELTARULE_TRY(refuse_serving_features(call_.args));
    if (saved == nullptr) {
      return invalid("saved", "a tensor", "null");
    }
    saved_ = *saved;
    DELTARULE_TRY(check_saved("saved", saved_, Access::kWrite, call_.problem, call_.regions));
    return call_.regions.check_overlap();
  }

  [[nodiscard]] bool saves() const {
    return call_.context.device == DELTARULE_CUDA && saved_.shape[0] > 0 &&
           call_.problem.value_heads > 0 && call_.problem.sequences > 0;
  }

  ForwardCall call_;
  deltarule_tensor saved_{};
  gpu::backward::LayerStages stages_;
  size_t workspace_bytes_ = 0;
};

}  // namespace
}  // namespace deltarule::detail

namespace detail = deltarule::detail;

deltarule_status deltarule_plan_forward_saving(const deltarule_args* args,
                                               const deltarule_tensor* saved,
                                               const deltarule_context* context,
                                               deltarule_plan* plan) {
  return detail::at_boundary([&] {
    detail::SavingCall call;
    DELTARULE_TRY(call.prepare(args, saved, context));
    return detail::write_plan(call.plan(), plan);
  });
}

deltarule_status deltarule_forward_saving(const deltarule_args* args, const deltarule_tensor* saved,
                                          const deltarule_context* context) {
  return detail::at_boundary([&] {
    detail::SavingCall call;
    DELTARULE_TRY(call.prepare(args, saved, context));
    return call.run();
  });
}
