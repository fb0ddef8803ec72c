// The decode kernels' entry points.
#pragma once

#include <cstdint>

#include "cuda/backend.hpp"

namespace deltarule::detail::gpu {

// Each of these leaves alone the sequences of more than `longest` tokens. With such a limit it must
// follow the prefill of the others, and runs beside it.
Status launch_strips(const Problem& problem, const Queue& queue, int64_t longest);
Status launch_direct(const Problem& problem, const Queue& queue, int64_t longest);
Status launch_direct_layer(const Problem& problem, const Queue& queue, int64_t longest);
Status launch_heads(const Problem& problem, const Queue& queue, int64_t longest);

// Brings the slots that the sequences read up to date, and empties the logs of those they write.
Status launch_flush(const Problem& problem, const Queue& queue);

}  // namespace deltarule::detail::gpu
