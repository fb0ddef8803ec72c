// The forward entry points: check, plan, run.
#include "api/forward.hpp"

#include "api/boundary.hpp"
#include "api/screen.hpp"

namespace deltarule::detail {

Status ForwardCall::check(const deltarule_args* given_args) {
  DELTARULE_TRY(read_args(given_args, args));
  DELTARULE_TRY(check_tokens(args, problem, regions));
  DELTARULE_TRY(check_results(args, problem, regions));
  DELTARULE_TRY(check_states(args, problem, regions));
  DELTARULE_TRY(check_serving(args, serving, problem, regions));
  DELTARULE_TRY(regions.check_overlap());
  relate_pools(problem);
  return {};
}

Status ForwardCall::prepare(const deltarule_args* given_args,
                            const deltarule_context* given_context) {
  DELTARULE_TRY(check(given_args));
  DELTARULE_TRY(read_context(given_context, context));
  auto algorithm = static_cast<deltarule_algorithm>(args.algorithm);
  if (problem.single_decay && algorithm == DELTARULE_ALGORITHM_AUTO) {
    algorithm = DELTARULE_ALGORITHM_RECURRENT;
  }
  return choose_route(problem, algorithm, context, route);
}

Status ForwardCall::run() const { return run_route(problem, route, context, regions); }

}  // namespace deltarule::detail

namespace detail = deltarule::detail;

deltarule_status deltarule_plan_forward(const deltarule_args* args,
                                        const deltarule_context* context, deltarule_plan* plan) {
  return detail::at_boundary([&] {
    detail::ForwardCall call;
    DELTARULE_TRY(call.prepare(args, context));
    return detail::write_plan(call.route.plan, plan);
  });
}

deltarule_status deltarule_forward(const deltarule_args* args, const deltarule_context* context) {
  return detail::at_boundary([&] {
    detail::ForwardCall call;
    DELTARULE_TRY(call.prepare(args, context));
    return call.run();
  });
}

deltarule_status deltarule_check_indices(const deltarule_args* args) {
  return detail::at_boundary([&] {
    detail::ForwardCall call;
    DELTARULE_TRY(call.check(args));
    DELTARULE_TRY(call.regions.check_not_null(/*only_indices=*/true));
    return detail::HostScreen(call.problem, /*reads_log=*/false).check();
  });
}
