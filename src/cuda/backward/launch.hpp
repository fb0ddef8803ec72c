// The GPU backward's entry point. The caller has checked the call and selected the device.
#pragma once

#include "core/gradients.hpp"
#include "cuda/backend.hpp"

namespace deltarule::detail::gpu {

Status launch_backward(Problem problem, const Gradients& gradients, deltarule_isa isa, Queue queue);

}  // namespace deltarule::detail::gpu
