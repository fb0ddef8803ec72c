// Checks, plans and runs the calls that have drafts or a layer.
#pragma once

#include "api/dispatch.hpp"
#include "api/regions.hpp"
#include "deltarule/serving.h"

namespace deltarule::detail {

struct ServingCall {
  // Copies of the caller's structs, which the regions point into.
  deltarule_drafts drafts;
  deltarule_layer layer;

  Route recurrence;    // of the problem without its layer
  bool fused = false;  // one GPU kernel runs the layer too
  int32_t convolved_type = 0;
  size_t convolved_bytes = 0;  // of the workspace, before the recurrence's own
};

// Follows the checks of api/checks.hpp.
Status check_serving(const deltarule_args& args, ServingCall& call, Problem& problem,
                     Regions& regions);
// For a problem whose states are checked.
Status check_log(const char* name, const deltarule_tensor& log, LogUse use, Problem& problem,
                 Regions& regions);

Status choose_serving_route(const Problem& problem, deltarule_algorithm algorithm,
                            const deltarule_context& context, ServingCall& call,
                            deltarule_plan& plan);
Status run_serving(const Problem& problem, const ServingCall& call,
                   const deltarule_context& context, const Regions& regions);

}  // namespace deltarule::detail
