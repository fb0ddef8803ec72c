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

// The same, with the parameters of one channel of g's head.
__device__ __forceinline__ float channel_log_decay(const Problem& problem, float raw, int gate_head,
                                                   int channel) {
  return log_decay(problem, raw, gate_rate(problem, gate_head),
                   load_parameter(problem.dt_bias, gate_head, channel));
}

// log2(1 + 2^x). The series takes over where 1 + 2^x would round 2^x away.
__device__ __forceinline__ float softplus2(float x) {
  const float small = ptx::exp2(-fabsf(x));
  return fmaxf(x, 0.0F) + (small < 0x1p-10F ? small * kLog2E : ptx::log2(1.0F + small));
}

// log_decay's two activations in fewer instructions, for kernels whose time follows their count:
// the constants are folded into one multiply-add, and there is no cap.
class FoldedGate {
 public:
  __device__ __forceinline__ static FoldedGate of(const Problem& problem, float a_log) {
    FoldedGate gate;
    gate.rate_ = gate_rate(a_log);
    gate.slope_ = is_bounded(problem) ? -gate.rate_ * kLog2E : kLog2E;
    return gate;
  }
  __device__ __forceinline__ static FoldedGate of_head(const Problem& problem, int gate_head) {
    return of(problem, load_parameter(problem.a_log, gate_head, 0));
  }

  [[nodiscard]] __device__ __forceinline__ float folded_bias(float bias) const {
    return slope_ * bias;
  }
  [[nodiscard]] __device__ __forceinline__ float folded_bias(const Problem& problem, int gate_head,
                                                             int channel) const {
    return folded_bias(load_parameter(problem.dt_bias, gate_head, channel));
  }

  // Calls body(activation), where activation(raw, folded bias) is the log decay.
  template <typename Body>
  __device__ __forceinline__ void with_activation(const Problem& problem, const Body& body) const {
    if (is_bounded(problem)) {
      body([&](float raw, float bias) {
        return problem.gate_lower_bound * ptx::reciprocal(1.0F + ptx::exp2(raw * slope_ + bias));
      });
    } else {
      body([&](float raw, float bias) {
        return rate_ * (-1.0F / kLog2E) * softplus2(raw * slope_ + bias);
      });
    }
  }

 private:
  __device__ __forceinline__ static bool is_bounded(const Problem& problem) {
    return problem.gate_activation == DELTARULE_GATE_BOUNDED;
  }

  float rate_;
  float slope_;
};

__device__ __forceinline__ float erase_gate(const Problem& problem, float raw) {
  if (problem.beta_activation == DELTARULE_BETA_IDENTITY) {
    return raw;
  }
  return (problem.beta_activation == DELTARULE_BETA_SIGMOID ? 1.0F : 2.0F) * sigmoid(raw);
}

}  // namespace deltarule::detail::gpu
