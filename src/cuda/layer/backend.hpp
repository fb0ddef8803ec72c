// The convolution and the gated norm as kernels of their own.
#pragma once

#include "core/stages.hpp"
#include "cuda/backend.hpp"

namespace deltarule::detail::gpu {

// Writes the q, k and v of `after`, with the L2 norm if that has none left to apply. Also stores
// the histories. `in_tiles` shares out a sequence's rows, for a problem that is screened or has no
// indices.
Status launch_convolution(const Problem& problem, const Problem& after, const Saves& saves,
                          bool in_tiles, const Queue& queue);
namespace prefill::fused_sm90 {
// The same before Hopper's fused layer, which convolves v by itself from the tables of `layer`.
Status launch_input_pass(const Problem& problem, const Problem& after, const Saves& saves,
                         const FusedLayer& layer, const Queue& queue);
}  // namespace prefill::fused_sm90
// Normalises and gates `source` into `out`, which may be the same.
Status launch_gated_norm(const Problem& problem, const TokenView& source, const Queue& queue);

}  // namespace deltarule::detail::gpu
