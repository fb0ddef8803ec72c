#include "reference/recurrence.hpp"

#include <algorithm>
#include <cmath>

#include "core/elements.hpp"
#include "core/rounding.hpp"

namespace deltarule::detail::reference {
namespace {

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

double activate_gate(const Problem& problem, double g, int32_t value_head, int32_t channel) {
  return std::min<double>(uncapped_gate(problem, g, value_head, channel), problem.gate_cap);
}

double activate_beta(const Problem& problem, double beta) {
  if (problem.beta_activation == DELTARULE_BETA_IDENTITY) {
    return beta;
  }
  return (problem.beta_activation == DELTARULE_BETA_DOUBLE_SIGMOID ? 2 : 1) * sigmoid(beta);
}

}  // namespace

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double parameter(const ParameterView& view, int32_t head, int32_t channel) {
  const int64_t index = head * view.head_stride + channel * view.channel_stride;
  return view.present() ? load_double(view.data, view.dtype, index) : 0;
}

double uncapped_gate(const Problem& problem, double g, int32_t value_head, int32_t channel) {
  if (problem.gate_activation != DELTARULE_GATE_LOG_DECAY) {
    const int32_t head = problem.g.head_of(value_head);
    const double rate = std::exp(parameter(problem.a_log, head, 0));
    const double biased = g + parameter(problem.dt_bias, head, channel);
    g = problem.gate_activation == DELTARULE_GATE_SOFTPLUS
            ? -rate * softplus(biased)
            : problem.gate_lower_bound * sigmoid(rate * biased);
  }
  return g;
}

void read_row(const TokenView& view, Place place, int32_t count, double absent, Row& row) {
  const int64_t offset = view.offset(place.batch, place.row, place.head);
  if (!view.per_channel) {
    std::fill_n(row.begin(), count,
                view.present() ? load_double(view.data, view.dtype, offset) : absent);
    return;
  }
  for (int32_t channel = 0; channel < count; ++channel) {
    row[channel] = load_double(view.data, view.dtype, offset + channel);
  }
}

void write_row(const TokenView& view, Place place, int32_t count, const Row& row) {
  const int64_t offset = view.offset(place.batch, place.row, place.head);
  for (int32_t channel = 0; channel < count; ++channel) {
    store_double(view.data, view.dtype, offset + channel, row[channel]);
  }
}

void normalize(Row& row, int32_t count) {
  double squares = kL2NormEpsilon;
  for (int32_t channel = 0; channel < count; ++channel) {
    squares += row[channel] * row[channel];
  }
  const double norm = std::sqrt(squares);
  for (int32_t channel = 0; channel < count; ++channel) {
    row[channel] /= norm;
  }
}

Token read_token(const Problem& problem, Place place) {
  const int32_t keys = problem.key_dim;
  Token token;
  read_row(problem.q, place, keys, 0, token.q);
  read_row(problem.k, place, keys, 0, token.k);
  read_row(problem.v, place, problem.value_dim, 0, token.v);
  read_row(problem.g, place, keys, 0, token.log_decay);
  read_row(problem.beta, place, keys, 1, token.erase);
  if (problem.l2_norm) {
    normalize(token.q, keys);
    normalize(token.k, keys);
  }
  for (int32_t i = 0; i < keys; ++i) {
    token.log_decay[i] = i == 0 || problem.g.per_channel
                             ? activate_gate(problem, token.log_decay[i], place.head, i)
                             : token.log_decay[0];
    token.erase[i] = i == 0 || problem.beta.per_channel ? activate_beta(problem, token.erase[i])
                                                        : token.erase[0];
  }
  if (problem.single_decay && place.row > 0) {
    std::fill_n(token.log_decay.begin(), keys, 0.0);
  }
  read_row(problem.w, place, problem.value_dim, token.erase[0], token.write);
  return token;
}

void read_state(const Problem& problem, const StateView& view, int64_t offset, State state) {
  for (int64_t i = 0; i < problem.key_dim; ++i) {
    for (int64_t j = 0; j < problem.value_dim; ++j) {
      state[i * problem.value_dim + j] =
          load_double(view.data, view.dtype, offset + i * view.key_stride + j * view.value_stride);
    }
  }
}

void write_state(const Problem& problem, const StateView& view, int64_t offset, State state) {
  for (int64_t i = 0; i < problem.key_dim; ++i) {
    for (int64_t j = 0; j < problem.value_dim; ++j) {
      double value = state[i * problem.value_dim + j];
      if (view.rounding_seed != nullptr) {
        value = round_stochastically(static_cast<float>(value), view.dtype,
                                     scramble(*view.rounding_seed));
      }
      store_double(view.data, view.dtype, offset + i * view.key_stride + j * view.value_stride,
                   value);
    }
  }
}

Row advance(const Problem& problem, const Token& token, State state) {
  const int64_t values = problem.value_dim;

  // S = Diag(exp(g)) S, and u = w * v - S^T (b * k).
  Row update;
  for (int64_t j = 0; j < values; ++j) {
    update[j] = token.write[j] * token.v[j];
  }
  for (int64_t i = 0; i < problem.key_dim; ++i) {
    const double decay = std::exp(token.log_decay[i]);
    const double erased_key = token.erase[i] * token.k[i];
    for (int64_t j = 0; j < values; ++j) {
      state[i * values + j] *= decay;
      update[j] -= state[i * values + j] * erased_key;
    }
  }

  // S = S + k u^T, and o = scale * S^T q.
  Row out{};
  for (int64_t i = 0; i < problem.key_dim; ++i) {
    const double key = token.k[i];
    const double query = problem.scale * token.q[i];
    for (int64_t j = 0; j < values; ++j) {
      state[i * values + j] += key * update[j];
      out[j] += state[i * values + j] * query;
    }
  }

  if (const double limit = problem.state_limit; limit > 0) {
    for (double& element : state) {
      element = std::clamp(element, -limit, limit);
    }
  }
  return out;
}

}  // namespace deltarule::detail::reference
