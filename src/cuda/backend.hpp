// The GPU kernels' entry points. The caller has checked the problem and selected the device.
#pragma once

#include "core/problem.hpp"
#include "core/status.hpp"
#include "cuda/runtime/queue.hpp"
#include "plan/forward.hpp"

namespace deltarule::detail::gpu {

Status launch_forward(Problem problem, const ForwardPlan& plan, Queue queue);

namespace prefill::two_pass {
Status launch_prefill(const Problem& problem, const Plan& plan, const Queue& queue);
}

namespace prefill::fused_sm90 {
// `layer` is empty unless the problem has one. Only a layer with scalar gates can save.
// `unwritten` is null, or the problem's table if the scheduler is to screen the batch.
Status launch_prefill(const Problem& problem, const Plan& plan, const FusedLayer& layer,
                      const Saves& saves, SequenceEntry* unwritten, const Queue& queue);
}  // namespace prefill::fused_sm90

}  // namespace deltarule::detail::gpu
