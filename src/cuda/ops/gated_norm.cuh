// The gated RMS norm: x / sqrt(mean(x * x) + epsilon) * weight * activation(gate).
#pragma once

#include "cuda/ops/gates.cuh"

namespace deltarule::detail::gpu {

// `squares` is x . x over a head's columns.
__device__ __forceinline__ float inverse_rms(const Problem& problem, float squares) {
  return ptx::rsqrt(fmaf(squares, ptx::reciprocal(static_cast<float>(problem.value_dim)),
                         problem.serving.norm.epsilon));
}

// The same where their count is a constant.
template <int kColumns>
__device__ __forceinline__ float inverse_rms(const Problem& problem, float squares) {
  return ptx::rsqrt(fmaf(squares, 1.0F / kColumns, problem.serving.norm.epsilon));
}

// `weight` is whatever an absent one reads as.
__device__ __forceinline__ float weighted_gate(const GatedNorm& norm, float gate, float weight) {
  return (norm.weight.present() ? weight : 1.0F) * sigmoid(gate) *
         (norm.activation == DELTARULE_NORM_SILU ? gate : 1.0F);
}

}  // namespace deltarule::detail::gpu
