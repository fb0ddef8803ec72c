// The fused activations' derivatives.
#pragma once

#include "core/gradients.hpp"
#include "cuda/ops/gates.cuh"

namespace deltarule::detail::gpu {

__device__ __forceinline__ bool is_plain_gate(const Problem& problem) {
  return problem.gate_activation == DELTARULE_GATE_LOG_DECAY && isinf(problem.gate_cap);
}

// The activation of one channel of one value head's gate.
struct DecayGate {
  float rate = 1;
  float bias = 0;

  struct Slopes {
    float by_gate = 0;
    float by_a_log = 0;
  };

  __device__ __forceinline__ DecayGate(const Problem& problem, int value_head, int channel) {
    if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY && channel < problem.key_dim) {
      const int head = problem.g.head_of(value_head);
      rate = gate_rate(problem, head);
      bias = load_parameter(problem.dt_bias, head, channel);
    }
  }

  [[nodiscard]] __device__ __forceinline__ float log_decay(const Problem& problem,
                                                           float raw) const {
    return gpu::log_decay(problem, raw, rate, bias);
  }

  // `g` is log_decay(raw).
  [[nodiscard]] __device__ __forceinline__ Slopes slopes(const Problem& problem, float raw,
                                                         float g) const {
    const float biased = raw + bias;
    Slopes result{1, 0};
    bool capped = raw > g;
    if (problem.gate_activation == DELTARULE_GATE_SOFTPLUS) {
      result = {-rate * sigmoid(biased), g};
      capped = problem.gate_cap < 0 && g == problem.gate_cap;
    } else if (problem.gate_activation == DELTARULE_GATE_BOUNDED) {
      const float slope = g * sigmoid(-rate * biased) * rate;
      result = {slope, slope == 0 ? 0 : slope * biased};
      capped = problem.gate_cap < 0 && g == problem.gate_cap;
    }
    return capped || g < kNegligibleLogDecay ? Slopes{} : result;
  }
};

// From beta after its activation.
__device__ __forceinline__ float beta_slope(const Problem& problem, float beta) {
  const float fraction = problem.beta_activation == DELTARULE_BETA_SIGMOID ? beta : 0.5F * beta;
  return problem.beta_activation == DELTARULE_BETA_IDENTITY ? 1.0F : beta * (1.0F - fraction);
}

// beta is folded in and later divided out, which zero would not survive.
__device__ __forceinline__ float nonzero(float beta) {
  constexpr float kLeast = 1e-12F;
  return fabsf(beta) < kLeast ? kLeast : beta;
}

// From dv . U, each of which holds beta once.
__device__ __forceinline__ float beta_gradient(const Problem& problem, float dot, float beta) {
  return dot * ptx::reciprocal(beta * beta) * beta_slope(problem, beta);
}

__device__ __forceinline__ float inverse_norm(const Problem& problem, float squares) {
  return problem.l2_norm ? ptx::rsqrt(squares + static_cast<float>(kL2NormEpsilon)) : 1.0F;
}

}  // namespace deltarule::detail::gpu
