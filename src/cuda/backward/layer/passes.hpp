// The passes that only a trained layer has. `problem` is screened if it has indices, and they
// leave alone the rows that no sound sequence takes.
#pragma once

#include "core/status.hpp"
#include "cuda/runtime/queue.hpp"
#include "plan/backward_layer.hpp"

namespace deltarule::detail::gpu::backward {

Status launch_convolution_gradients(const Problem& problem, const Gradients& gradients,
                                    const LayerGradients& layer, const LayerPlan& plan,
                                    const Queue& queue);

Status launch_activate_gates(const Problem& problem, const LayerStages& stages, const Queue& queue);
Status launch_gate_gradients(const Problem& problem, const Gradients& gradients,
                             const LayerPlan& plan, const Queue& queue);

// With `shares_chip`, it leaves room for the next kernel to run beside it.
Status launch_norm_gradients(const Problem& problem, const Gradients& gradients,
                             const LayerGradients& layer, const LayerPlan& plan, bool shares_chip,
                             const Queue& queue);

}  // namespace deltarule::detail::gpu::backward
