// The CPU backward's entry points. `choice` is that of the chunked forward.
#pragma once

#include "core/gradients.hpp"
#include "cpu/backend.hpp"

namespace deltarule::detail::cpu {

Status backward(const Problem& problem, const Gradients& gradients, const Choice& choice,
                const deltarule_context& context);
// For a problem with a convolution or a gated norm.
Status layer_backward(const Problem& problem, const Gradients& gradients,
                      const LayerGradients& layer, const Choice& choice,
                      const deltarule_context& context);

}  // namespace deltarule::detail::cpu
