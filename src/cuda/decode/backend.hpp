// The serving kernels' entry points.
#pragma once

#include "cuda/backend.hpp"

namespace deltarule::detail::gpu {

// Brings the slots that the sequences read up to date, and empties the logs of those they write.
Status launch_flush(const Problem& problem, const Queue& queue);
// The recurrence with its drafts and its layer, for a problem that plan_heads() takes. `longest` is
// as for launch_step().
Status launch_heads(const Problem& problem, const Queue& queue, int64_t longest);
// Writes the convolved q, k and v to `convolved`, a dense [B, T, C] of q's type.
Status launch_convolution(const Problem& problem, void* convolved, const Queue& queue);
// Only moves the convolution's state past the tokens.
Status launch_history_update(const Problem& problem, const Queue& queue);
// Normalises and gates `out` in place.
Status launch_gated_norm(const Problem& problem, const Queue& queue);

}  // namespace deltarule::detail::gpu
