// One forward call: checked and planned, then run.
#pragma once

#include "api/checks.hpp"
#include "api/dispatch.hpp"

namespace deltarule::detail {

// Stays where it was checked: `regions` points into its copies of the caller's structs.
struct ForwardCall {
  Status check(const deltarule_args* given_args);
  // Checks and plans.
  Status prepare(const deltarule_args* given_args, const deltarule_context* given_context);
  // The context's workspace may be set in between.
  Status run() const;

  deltarule_args args;
  ServingArgs serving;
  deltarule_context context;
  Problem problem;
  Regions regions;
  Route route;
};

}  // namespace deltarule::detail
