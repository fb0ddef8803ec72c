// One forward call: checked and planned, then run.
#pragma once

#include "api/dispatch.hpp"
#include "api/serving.hpp"

namespace deltarule::detail {

// Stays where it was prepared: `regions` points into its copies of the caller's structs.
struct ForwardCall {
  Status prepare(const deltarule_args* given_args, const deltarule_context* given_context);
  // The context's workspace may be set in between.
  Status run() const;

  deltarule_args args;
  deltarule_context context;
  Problem problem;
  Regions regions;
  Route route;
  ServingCall serving;
};

}  // namespace deltarule::detail
