// The GPU kernels' entry points. The caller has checked the problem and selected the device.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "core/status.hpp"
#include "cuda/runtime/queue.hpp"
#include "plan/forward.hpp"

namespace deltarule::detail::gpu {

Status launch_forward(Problem problem, const ForwardPlan& plan, Queue queue);

// Leaves alone the sequences of more than `longest` tokens. With such a limit it must follow
// the prefill of the others, and runs beside it.
Status launch_step(const Problem& problem, const Queue& queue, int64_t longest = INT64_MAX);

namespace prefill::two_pass {
Status launch_prefill(const Problem& problem, const Plan& plan, const Queue& queue);
}

namespace prefill::fused_sm90 {
Status launch_prefill(const Problem& problem, const Plan& plan, const Queue& queue);
}

}  // namespace deltarule::detail::gpu
