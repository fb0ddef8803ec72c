// The direct kernel's entry point.
#pragma once

#include "cuda/backend.hpp"

namespace deltarule::detail::gpu {

// For a problem that prefers_direct() accepts.
Status launch_direct(const Problem& problem, const Queue& queue, int64_t longest);

}  // namespace deltarule::detail::gpu
