// The kernels that screen a batch's index data, and that write the results which others leave out.
#pragma once

#include <cstdint>

#include "core/gradients.hpp"
#include "cuda/backend.hpp"

namespace deltarule::detail::gpu {

// Which of its neighbours the screen may run beside.
enum class Overlap : uint8_t { kNone, kPrior, kBoth };

// Writes the table of sequences to the start of the workspace, and reports the faults. If the
// problem has an output, also writes the results of every row and sequence that will be skipped.
Status launch_screen(const Problem& problem, Overlap overlap, const Queue& queue);

// The same for gradients. It follows the kernels that write the rest of them.
Status launch_gradient_fill(const Problem& problem, const Gradients& gradients, const Queue& queue);

}  // namespace deltarule::detail::gpu
