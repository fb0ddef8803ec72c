// The gradients of the convolution and the gated norm, as each instruction set provides them.
//
// A call takes one head through every sequence, so the weights' gradients are summed in one order
// whatever the number of threads.
#pragma once

#include <cstdint>

#include "core/gradients.hpp"
#include "cpu/isa.hpp"

namespace deltarule::detail::cpu {

// `problem.out` holds the recurrence's output in fp32, which this replaces with its gradient.
// It adds the head's part of the weight's gradient to the V `d_weight`.
DELTARULE_CPU_DECLARE(void gated_norm_backward(const Problem& problem, const TokenView& d_out,
                                               const TokenView& d_gate, int32_t head,
                                               double* d_weight))

// `head` counts q's heads, then k's, then v's. `d_convolved` is dense [B, T, C].
DELTARULE_CPU_DECLARE(void convolution_backward(const Problem& problem, const Gradients& gradients,
                                                const LayerGradients& layer, int32_t head,
                                                const float* d_convolved))

}  // namespace deltarule::detail::cpu
