// Chooses the kernels for a checked forward problem, and runs them.
#pragma once

#include "api/regions.hpp"
#include "cpu/backend.hpp"
#include "plan/forward.hpp"

namespace deltarule::detail {

struct Route {
  deltarule_plan plan{};  // as the caller sees it
  cpu::Choice cpu;
  Chip chip;
  ForwardPlan cuda;
};

Status choose_route(const Problem& problem, deltarule_algorithm algorithm,
                    const deltarule_context& context, Route& route);

// Checks the pointers and the workspace, then runs on the context's device.
Status run_route(const Problem& problem, const Route& route, const deltarule_context& context,
                 const Regions& regions);

}  // namespace deltarule::detail
