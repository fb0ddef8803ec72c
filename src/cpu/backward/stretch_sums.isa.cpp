#include "cpu/backward/stretch_sums.hpp"

#include "cpu/simd/convert.hpp"
#include "cpu/simd/math.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

using Place = StretchSums::Place;

int64_t offset_of(const TokenView& view, const Place& place, int row) {
  const Sequence& sequence = place.work.sequence;
  return view.offset(sequence.batch, sequence.first_row + place.first + row, place.work.head);
}

int width_of(const TokenView& gate, int channels) { return gate.per_channel ? channels : 1; }

// A scalar fills one vector, and an absent tensor reads as 1.
struct alignas(kCacheLine) InputRow {
  float at[DELTARULE_MAX_HEAD_DIM];

  InputRow(const TokenView& view, const Place& place, int row, int channels) {
    const int64_t offset = offset_of(view, place, row);
    if (view.per_channel) {
      load_row(view.data, view.dtype, offset, channels, at);
      return;
    }
    store(at, broadcast(view.present() ? load_element(view.data, view.dtype, offset) : 1.0F));
  }
};

DELTARULE_INLINE void add_to(float* sums, Floats terms) { store(sums, load(sums) + terms); }

struct Gate {
  Floats value, slope;
};

DELTARULE_INLINE Gate beta_of(const Problem& problem, Floats raw) {
  if (problem.beta_activation == DELTARULE_BETA_IDENTITY) {
    return {raw, broadcast(1)};
  }
  const Floats fraction = sigmoid(raw);
  const Floats beta = problem.beta_activation == DELTARULE_BETA_SIGMOID ? fraction : 2 * fraction;
  return {beta, beta * (1 - fraction)};
}

// From the gradient of factor * x, or of factor * x / |x|, to that of x.
void pass_norm(const TokenView& view, const Place& place, int row, float factor, float* gradient) {
  const int keys = place.problem.key_dim;
  if (!place.problem.l2_norm) {
    for (int channel = 0; channel < keys; channel += kLanes) {
      store(gradient + channel, load(gradient + channel) * factor);
    }
    return;
  }
  const InputRow input(view, place, row, keys);
  Floats squares{}, along{};
  for (int channel = 0; channel < keys; channel += kLanes) {
    squares += load(input.at + channel) * load(input.at + channel);
    along += load(input.at + channel) * load(gradient + channel);
  }
  const float length_squared = sum(squares) + static_cast<float>(kL2NormEpsilon);
  const float part = sum(along) / length_squared;
  const float scale = factor / __builtin_sqrtf(length_squared);
  for (int channel = 0; channel < keys; channel += kLanes) {
    store(gradient + channel, (load(gradient + channel) - part * load(input.at + channel)) * scale);
  }
}

// One token's sum of a gradient. Those that no sibling shares take turns in one row, which stays
// in the cache.
float* sum_of(const TokenView& gradient, const Place& place, int row, float (*rows)[kRowFloats]) {
  return rows[gradient.heads == place.problem.value_heads ? 0 : row];
}

void store_if_complete(const TokenView& gradient, const Place& place, int row, int channels,
                       float* sums) {
  if (!place.completes(gradient)) {
    return;
  }
  if (gradient.present()) {
    if (!gradient.per_channel) {
      sums[0] = sum(load(sums));
    }
    store_row(gradient.data, gradient.dtype, offset_of(gradient, place, row),
              width_of(gradient, channels), sums);
  }
  fill(sums, channels, 0);
}

}  // namespace

void StretchSums::add_decay_gate(const Place& place, int row, const Token& token,
                                 const float* d_log_decay, float* d_gate) {
  const Problem& problem = place.problem;
  const InputRow raw(problem.g, place, row, problem.key_dim);
  const float rate = place.stream.gate_rate();
  const Floats least_decay = exp(broadcast(kNegligibleLogDecay));
  Floats folded{};
  for (int channel = 0; !problem.g.per_channel && channel < problem.key_dim; channel += kLanes) {
    folded += load(d_log_decay + channel);
  }
  for (int channel = 0; channel < width_of(problem.g, problem.key_dim); channel += kLanes) {
    const Floats bias = problem.g.per_channel ? load(place.stream.gate_bias() + channel)
                                              : broadcast(place.stream.gate_bias()[0]);
    const Floats biased = load(raw.at + channel) + bias;
    Floats g = load(raw.at + channel);
    Floats by_gate = broadcast(1);
    Floats by_a_log{};
    if (problem.gate_activation == DELTARULE_GATE_SOFTPLUS) {
      by_a_log = g = -rate * softplus(biased);
      by_gate = -rate * sigmoid(biased);
    } else if (problem.gate_activation == DELTARULE_GATE_BOUNDED) {
      g = problem.gate_lower_bound * sigmoid(rate * biased);
      by_gate = g * sigmoid(-rate * biased) * rate;
      by_a_log = by_gate == 0 ? Floats{} : by_gate * biased;
    }
    const Ints inert = (g > problem.gate_cap) | (load(token.decay + channel) < least_decay);
    const Floats d_log = problem.g.per_channel ? load(d_log_decay + channel) : folded;
    const Floats term = inert ? Floats{} : d_log * by_gate;
    add_to(d_gate + channel, term);
    add_to(dt_bias_ + channel, term);
    add_to(a_log_ + channel, inert ? Floats{} : d_log * by_a_log);
  }
}

void StretchSums::add(const Place& place, int row, const Token& token, const ChunkGradients& chunk,
                      int index) {
  const Problem& problem = place.problem;
  const Gradients& gradients = place.gradients;
  float* d_query = sum_of(gradients.q, place, row, q_);
  float* d_key = sum_of(gradients.k, place, row, k_);
  float* d_beta = sum_of(gradients.beta, place, row, beta_);
  float* d_write = sum_of(gradients.w, place, row, w_);

  const InputRow raw_beta(problem.beta, place, row, problem.key_dim);
  Gate beta{};
  Floats d_scalar_beta{};
  for (int channel = 0; channel < problem.key_dim; channel += kLanes) {
    if (channel == 0 || problem.beta.per_channel) {
      beta = beta_of(problem, load(raw_beta.at + channel));
    }
    const Floats d_erase = load(chunk.erase[index] + channel);
    add_to(d_query + channel, load(chunk.query[index] + channel));
    add_to(d_key + channel, load(chunk.key[index] + channel) + beta.value * d_erase);
    const Floats term = load(token.key + channel) * d_erase * beta.slope;
    if (problem.beta.per_channel) {
      add_to(d_beta + channel, term);
    } else {
      d_scalar_beta += term;
    }
  }

  const bool gated = problem.w.present();
  alignas(kCacheLine) float d_value[DELTARULE_MAX_HEAD_DIM];
  const InputRow value(problem.v, place, row, problem.value_dim);
  const InputRow write(problem.w, place, row, gated ? problem.value_dim : 0);
  for (int channel = 0; channel < problem.value_dim; channel += kLanes) {
    const Floats d_residual = load(chunk.value[index] + channel);
    const Floats term = d_residual * load(value.at + channel);
    store(d_value + channel, d_residual * (gated ? load(write.at + channel) : beta.value));
    if (gated) {
      add_to(d_write + channel, term);
    } else {
      d_scalar_beta += term * beta.slope;
    }
  }
  add_to(d_beta, d_scalar_beta);
  if (gradients.v.present()) {
    store_row(gradients.v.data, gradients.v.dtype, offset_of(gradients.v, place, row),
              problem.value_dim, d_value);
  }

  if (place.last_sibling) {
    pass_norm(problem.q, place, row, static_cast<float>(problem.scale), d_query);
    pass_norm(problem.k, place, row, 1, d_key);
  }
  store_if_complete(gradients.q, place, row, problem.key_dim, d_query);
  store_if_complete(gradients.k, place, row, problem.key_dim, d_key);
  store_if_complete(gradients.beta, place, row, width_of(problem.beta, problem.key_dim), d_beta);
  store_if_complete(gradients.w, place, row, gated ? problem.value_dim : 0, d_write);
  if (gradients.g.present() || gradients.wants_parameters()) {
    float* d_gate = sum_of(gradients.g, place, row, g_);
    add_decay_gate(place, row, token, chunk.log_decay[index], d_gate);
    store_if_complete(gradients.g, place, row, width_of(problem.g, problem.key_dim), d_gate);
  }
}

void StretchSums::pass_parameters(const Place& place, const Group& group) {
  const Problem& problem = place.problem;
  const int64_t first = int64_t{place.work.head} * problem.key_dim;
  for (int channel = 0; group.d_a_log != nullptr && channel < problem.key_dim; ++channel) {
    group.d_a_log[first + channel] += a_log_[channel];
    group.d_dt_bias[first + channel] += dt_bias_[channel];
  }
  __builtin_memset(a_log_, 0, sizeof a_log_);
  __builtin_memset(dt_bias_, 0, sizeof dt_bias_);
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
