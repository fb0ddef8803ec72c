// The GPU kernels' entry points. The caller has checked the problem and selected the device.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "core/status.hpp"
#include "plan/forward.hpp"

namespace deltarule::detail::gpu {

struct Queue {
  void* stream = nullptr;     // cudaStream_t
  void* workspace = nullptr;  // aligned to kWorkspaceAlignment; arbitrary contents
  Chip chip;
};

Status launch_forward(Problem problem, const ForwardPlan& plan, Queue queue);

// Leaves alone the sequences of more than `longest` tokens. With such a limit it must follow
// the prefill of the others, and runs beside it.
Status launch_step(const Problem& problem, const Queue& queue, int64_t longest = INT64_MAX);
Status launch_sm80(const Problem& problem, const Sm80Plan& plan, const Queue& queue);
Status launch_sm90(const Problem& problem, const Sm90Plan& plan, const Queue& queue);

}  // namespace deltarule::detail::gpu
