// The fused gate activations.
#pragma once

#include "core/problem.hpp"
#include "cuda/ptx/math.cuh"
#include "cuda/tile/element.cuh"

namespace deltarule::detail::gpu {

inline constexpr float kLog2E = 1.4426950408889634F;

__device__ __forceinline__ float sigmoid(float x) {
  return ptx::reciprocal(1.0F + ptx::exp2(-kLog2E * x));
}

__device__ __forceinline__ float softplus(float x) {
  return fmaxf(x, 0.0F) + log1pf(ptx::exp2(-kLog2E * fabsf(x)));
}

__device__ __forceinline__ float load_parameter(const ParameterView& view, int head, int channel) {
  return view.present() ? load_element(view.data, view.dtype,
                                       head * view.head_stride + channel * view.channel_stride)
                        : 0.0F;
}

// exp(a_log). NaN stays NaN.
__device__ __forceinline__ float gate_rate(float a_log) {
  const float rate = ptx::exp2(kLog2E * a_log);
  return rate > kLargestGateRate ? kLargestGateRate : rate;
}

__device__ __forceinline__ float gate_rate(const Problem& problem, int gate_head) {
  return gate_rate(load_parameter(problem.a_log, gate_head, 0));
}

__device__ __forceinline__ float capped(const Problem& problem, float g) {
  return g > problem.gate_cap ? problem.gate_cap : g;
}

// The natural log of the decay. NaN stays NaN.
__device__ __forceinline__ float log_decay(const Problem& problem, float raw, float rate,
                                           float bias) {
  float g = raw;
  if (problem.gate_activation == DELTARULE_GATE_SOFTPLUS) {
    g = -rate * softplus(raw + bias);
  } else if (problem.gate_activation == DELTARULE_GATE_BOUNDED) {
    g = problem.gate_lower_bound * sigmoid(rate * (raw + bias));
  }
  return capped(problem, g);
}

__device__ __forceinline__ float erase_gate(const Problem& problem, float raw) {
  if (problem.beta_activation == DELTARULE_BETA_IDENTITY) {
    return raw;
  }
  return (problem.beta_activation == DELTARULE_BETA_SIGMOID ? 1.0F : 2.0F) * sigmoid(raw);
}

}  // namespace deltarule::detail::gpu
