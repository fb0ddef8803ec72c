// One backward call, as its checks leave it.
#pragma once

#include "api/checks.hpp"
#include "core/gradients.hpp"
#include "cpu/backend.hpp"
#include "deltarule/backward.h"
#include "plan/chip.hpp"

namespace deltarule::detail {

// Stays where it was checked: `regions` points into its copies of the caller's structs.
struct BackwardCall {
  deltarule_args args;
  ServingArgs serving{};
  deltarule_gradients given;
  deltarule_context context;
  Problem problem;
  Gradients gradients;
  LayerGradients layer_gradients;
  void* saved = nullptr;
  Regions regions;
  deltarule_plan plan{};
  cpu::Choice cpu;
  Chip chip;
  size_t workspace_bytes = 0;
};

// Fills the problem and the gradients from `args`, `given` and `context`.
Status check_backward(BackwardCall& call);

// Refuses what has no backward.
Status refuse_serving_features(const deltarule_args& args);
// After the layer. `name` is that of `saved`.
Status check_saved(const char* name, const deltarule_tensor& saved, Access access,
                   const Problem& problem, Regions& regions);

}  // namespace deltarule::detail
