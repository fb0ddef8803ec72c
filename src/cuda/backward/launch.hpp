// The GPU backward's entry point. The caller has checked the call and selected the device.
#pragma once

#include "core/gradients.hpp"
#include "core/status.hpp"
#include "cuda/runtime/queue.hpp"

namespace deltarule::detail::gpu::backward {

Status launch_backward(Problem problem, const Gradients& gradients, deltarule_isa isa, Queue queue);

}  // namespace deltarule::detail::gpu::backward
