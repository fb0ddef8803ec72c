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

  DecayGate() = default;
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

struct Activated {
  float log_decay;
  DecayGate::Slopes slopes;
};

// Calls body(activation), where activation(gate, raw) is the gate's log_decay and slopes, to the
// precision of bf16 inputs and in far fewer instructions. No branch lies among those that it takes.
template <typename Body>
__device__ __forceinline__ void with_quick_activation(const Problem& problem, const Body& body) {
  const auto limited = [&](float g, const DecayGate::Slopes& slopes) {
    const bool is_flat = g > problem.gate_cap || g < kNegligibleLogDecay;
    return Activated{capped(problem, g), is_flat ? DecayGate::Slopes{} : slopes};
  };
  if (problem.gate_activation == DELTARULE_GATE_SOFTPLUS) {
    body([&](const DecayGate& gate, float raw) {
      const float x = kLog2E * (raw + gate.bias);
      const float small = ptx::exp2(-fabsf(x));  // softplus2's
      const float g = gate.rate * (-1.0F / kLog2E) * softplus2(x);
      return limited(g, {-gate.rate * (x < 0 ? small : 1.0F) * ptx::reciprocal(1.0F + small), g});
    });
  } else if (problem.gate_activation == DELTARULE_GATE_BOUNDED) {
    body([&](const DecayGate& gate, float raw) {
      const float biased = raw + gate.bias;
      const float g = problem.gate_lower_bound * sigmoid(gate.rate * biased);
      const float slope = g * sigmoid(-gate.rate * biased) * gate.rate;
      return limited(g, {slope, slope == 0 ? 0 : slope * biased});
    });
  } else {
    body([&](const DecayGate& /*gate*/, float raw) { return limited(raw, {1, 0}); });
  }
}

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

}  // namespace deltarule::detail::gpu
