// The GPU backward's entry points. The caller has checked the call and selected the device.
#pragma once

#include "core/gradients.hpp"
#include "core/status.hpp"
#include "cuda/runtime/queue.hpp"
#include "plan/backward_layer.hpp"

namespace deltarule::detail::gpu::backward {

// `saved` is what launch_saving_forward left, or null.
Status launch_backward(Problem problem, const Gradients& gradients, const LayerGradients& layer,
                       void* saved, Queue queue);

// The forward of a layer, through the buffers of `stages`.
Status launch_saving_forward(Problem problem, const LayerStages& stages, Queue queue);

}  // namespace deltarule::detail::gpu::backward
