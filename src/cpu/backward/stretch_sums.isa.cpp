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

// A scalar is repeated, and an absent tensor reads as 1.
struct alignas(kCacheLine) InputRow {
  float at[DELTARULE_MAX_HEAD_DIM];

  InputRow(const TokenView& view, const Place& place, int row, int channels) {
    const int64_t offset = offset_of(view, place, row);
    if (view.per_channel) {
      load_row(view.data, view.dtype, offset, channels, at);
      return;
    }
    const float scalar = view.present() ? load_element(view.data, view.dtype, offset) : 1.0F;
    for (int channel = 0; channel < channels; channel += kLanes) {
      store(at + channel, broadcast(scalar));
    }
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

void write_and_clear(const TokenView& view, const Place& place, int row, int channels,
                     float* sums) {
  if (view.present() && !view.per_channel) {
    Floats total{};
    for (int channel = 0; channel < channels; channel += kLanes) {
      total += load(sums + channel);
    }
    sums[0] = sum(total);
  }
  if (view.present()) {
    store_row(view.data, view.dtype, offset_of(view, place, row), view.per_channel ? channels : 1,
              sums);
  }
  __builtin_memset(sums, 0, round_up(channels, kLanes) * sizeof(float));
}

}  // namespace

void StretchSums::add_decay_gate(const Place& place, int row, const Token& token,
                                 const float* d_log_decay) {
  const Problem& problem = place.problem;
  const InputRow raw(problem.g, place, row, problem.key_dim);
  const float rate = place.stream.gate_rate();
  const Floats least_decay = exp(broadcast(kNegligibleLogDecay));
  for (int channel = 0; channel < problem.key_dim; channel += kLanes) {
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
    const Floats d_gate = inert ? Floats{} : load(d_log_decay + channel) * by_gate;
    add_to(g_[row] + channel, d_gate);
    add_to(dt_bias_ + channel, d_gate);
    add_to(a_log_ + channel, inert ? Floats{} : load(d_log_decay + channel) * by_a_log);
  }
}

void StretchSums::add(const Place& place, int row, const Token& token, const ChunkGradients& chunk,
                      int index) {
  const Problem& problem = place.problem;
  const InputRow raw_beta(problem.beta, place, row, problem.key_dim);
  Gate beta{};
  for (int channel = 0; channel < problem.key_dim; channel += kLanes) {
    if (channel == 0 || problem.beta.per_channel) {
      beta = beta_of(problem, load(raw_beta.at + channel));
    }
    const Floats d_erase = load(chunk.erase[index] + channel);
    add_to(q_[row] + channel, load(chunk.query[index] + channel));
    add_to(k_[row] + channel, load(chunk.key[index] + channel) + beta.value * d_erase);
    add_to(beta_[row] + channel, load(token.key + channel) * d_erase * beta.slope);
  }

  const bool gated = problem.w.present();
  const InputRow value(problem.v, place, row, problem.value_dim);
  const InputRow write(problem.w, place, row, gated ? problem.value_dim : 0);
  for (int channel = 0; channel < problem.value_dim; channel += kLanes) {
    const Floats d_residual = load(chunk.value[index] + channel);
    store(v_[row] + channel, d_residual * (gated ? load(write.at + channel) : beta.value));
    const Floats d_write = d_residual * load(value.at + channel);
    gated ? add_to(w_[row] + channel, d_write) : add_to(beta_[row], d_write * beta.slope);
  }
  if (place.gradients.g.present() || place.gradients.wants_parameters()) {
    add_decay_gate(place, row, token, chunk.log_decay[index]);
  }
}

void StretchSums::write(const Place& place, int rows, bool last_sibling, const Group& group) {
  const Problem& problem = place.problem;
  const Gradients& gradients = place.gradients;
  for (int row = 0; row < rows; ++row) {
    const auto write_if_complete = [&](const TokenView& view, int channels, float* sums) {
      if (last_sibling || view.heads == problem.value_heads) {
        write_and_clear(view, place, row, channels, sums);
      }
    };
    if (last_sibling) {
      pass_norm(problem.q, place, row, static_cast<float>(problem.scale), q_[row]);
      pass_norm(problem.k, place, row, 1, k_[row]);
    }
    write_if_complete(gradients.q, problem.key_dim, q_[row]);
    write_if_complete(gradients.k, problem.key_dim, k_[row]);
    write_if_complete(gradients.v, problem.value_dim, v_[row]);
    write_if_complete(gradients.g, problem.key_dim, g_[row]);
    write_if_complete(gradients.beta, problem.key_dim, beta_[row]);
    write_if_complete(gradients.w, problem.value_dim, w_[row]);
  }
  const int64_t first = int64_t{place.work.head} * problem.key_dim;
  for (int channel = 0; group.d_a_log != nullptr && channel < problem.key_dim; ++channel) {
    group.d_a_log[first + channel] += a_log_[channel];
    group.d_dt_bias[first + channel] += dt_bias_[channel];
  }
  __builtin_memset(a_log_, 0, sizeof a_log_);
  __builtin_memset(dt_bias_, 0, sizeof dt_bias_);
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
