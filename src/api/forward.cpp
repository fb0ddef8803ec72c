// The forward entry points: check, plan, run.
#include "api/boundary.hpp"
#include "api/checks.hpp"
#include "api/dispatch.hpp"
#include "api/serving.hpp"

namespace deltarule::detail {
namespace {

struct ForwardCall {
  deltarule_args args;
  deltarule_context context;
  Problem problem;
  Regions regions;
  Route route;
  ServingCall serving;
};

Status prepare(const deltarule_args* args, const deltarule_context* context, ForwardCall& call) {
  DELTARULE_TRY(read_args(args, call.args));
  DELTARULE_TRY(read_context(context, call.context));
  DELTARULE_TRY(check_tokens(call.args, call.problem, call.regions));
  DELTARULE_TRY(check_results(call.args, call.problem, call.regions));
  DELTARULE_TRY(check_states(call.args, call.problem, call.regions));
  if (call.problem.has_serving) {
    DELTARULE_TRY(check_serving(call.args, call.serving, call.problem, call.regions));
  }
  DELTARULE_TRY(call.regions.check_overlap());
  const auto algorithm = static_cast<deltarule_algorithm>(call.args.algorithm);
  if (call.problem.has_serving) {
    return choose_serving_route(call.problem, algorithm, call.context, call.serving,
                                call.route.plan);
  }
  return choose_route(call.problem, algorithm, call.context, call.route);
}

}  // namespace
}  // namespace deltarule::detail

namespace detail = deltarule::detail;

deltarule_status deltarule_plan_forward(const deltarule_args* args,
                                        const deltarule_context* context, deltarule_plan* plan) {
  return detail::at_boundary([&] {
    detail::ForwardCall call;
    DELTARULE_TRY(detail::prepare(args, context, call));
    return detail::write_plan(call.route.plan, plan);
  });
}

deltarule_status deltarule_forward(const deltarule_args* args, const deltarule_context* context) {
  return detail::at_boundary([&] {
    detail::ForwardCall call;
    DELTARULE_TRY(detail::prepare(args, context, call));
    if (call.problem.has_serving) {
      return detail::run_serving(call.problem, call.serving, call.context, call.regions);
    }
    return detail::run_route(call.problem, call.route, call.context, call.regions);
  });
}
