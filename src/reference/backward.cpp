#include "reference/backward.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/elements.hpp"
#include "core/sequence.hpp"
#include "reference/recurrence.hpp"

namespace deltarule::detail::reference {
namespace {

// A gradient with a row for each token, summed in float64 and rounded once.
class TokenSum {
 public:
  TokenSum(const Problem& problem, const TokenView& view, int32_t channels)
      : view_(view), tokens_(problem.tokens), width_(view.per_channel ? channels : 1) {
    sums_.resize(view.present() ? problem.batch * tokens_ * view.heads * width_ : 0);
  }

  // A scalar gate sums over its channels.
  void add(Place place, int32_t channel, double value) {
    if (view_.present()) {
      const int64_t row = (place.batch * tokens_ + place.row) * view_.heads;
      sums_[(row + view_.head_of(place.head)) * width_ + channel % width_] += value;
    }
  }

  void write() const {
    for (int64_t index = 0; index < std::ssize(sums_); ++index) {
      const int64_t row = index / width_ / view_.heads;
      const int64_t offset = row / tokens_ * view_.batch_stride +
                             row % tokens_ * view_.token_stride +
                             index / width_ % view_.heads * view_.head_stride + index % width_;
      store_double(view_.data, view_.dtype, offset, sums_[index]);
    }
  }

 private:
  TokenView view_;
  int64_t tokens_;
  int64_t width_;
  std::vector<double> sums_;
};

class ParameterSum {
 public:
  ParameterSum(const Problem& problem, const ParameterView& view)
      : view_(view),
        width_(view.channel_stride != 0 ? problem.key_dim : 1),
        sums_(problem.g.heads * width_) {}

  void add(int32_t head, int32_t channel, double value) {
    sums_[head * width_ + channel % width_] += value;
  }

  void write() const {
    for (int64_t index = 0; view_.present() && index < std::ssize(sums_); ++index) {
      store_double(const_cast<void*>(view_.data), view_.dtype,
                   index / width_ * view_.head_stride + index % width_, sums_[index]);
    }
  }

 private:
  ParameterView view_;
  int64_t width_;
  std::vector<double> sums_;
};

struct Sums {
  TokenSum q, k, v, g, beta, w;
  ParameterSum a_log, dt_bias;
};

// Takes `adjoint` from the gradient of the state after a token to that of the state `before` it,
// and returns the gradients of the token's operands.
Token retreat(const Problem& problem, const Token& token, const Row& d_out, State before,
              State adjoint) {
  const int64_t values = problem.value_dim;
  Row decay, update, d_update{};
  for (int64_t j = 0; j < values; ++j) {
    update[j] = token.write[j] * token.v[j];
  }
  for (int64_t i = 0; i < problem.key_dim; ++i) {
    decay[i] = std::exp(token.log_decay[i]);
    for (int64_t j = 0; j < values; ++j) {
      update[j] -= decay[i] * before[i * values + j] * token.erase[i] * token.k[i];
      adjoint[i * values + j] += problem.scale * token.q[i] * d_out[j];
      d_update[j] += adjoint[i * values + j] * token.k[i];
    }
  }

  Token gradient{};
  for (int64_t i = 0; i < problem.key_dim; ++i) {
    double d_erased_key = 0;
    for (int64_t j = 0; j < values; ++j) {
      const double decayed = decay[i] * before[i * values + j];
      const double d_decayed = adjoint[i * values + j] - token.erase[i] * token.k[i] * d_update[j];
      gradient.q[i] += problem.scale * (decayed + token.k[i] * update[j]) * d_out[j];
      gradient.k[i] += adjoint[i * values + j] * update[j];
      gradient.log_decay[i] += decayed * d_decayed;
      d_erased_key -= decayed * d_update[j];
      adjoint[i * values + j] = decay[i] * d_decayed;
    }
    gradient.k[i] += token.erase[i] * d_erased_key;
    gradient.erase[i] = token.k[i] * d_erased_key;
  }
  for (int64_t j = 0; j < values; ++j) {
    gradient.v[j] = token.write[j] * d_update[j];
    gradient.write[j] = token.v[j] * d_update[j];
  }
  return gradient;
}

void add_through_norm(const Problem& problem, const TokenView& view, Place place,
                      const Row& gradient, TokenSum& sum) {
  Row raw;
  read_row(view, place, problem.key_dim, 0, raw);
  double squares = kL2NormEpsilon;
  double along = 0;
  for (int32_t i = 0; i < problem.key_dim; ++i) {
    squares += raw[i] * raw[i];
    along += raw[i] * gradient[i];
  }
  for (int32_t i = 0; i < problem.key_dim; ++i) {
    sum.add(place, i,
            problem.l2_norm ? (gradient[i] - raw[i] * along / squares) / std::sqrt(squares)
                            : gradient[i]);
  }
}

void add_through_gate(const Problem& problem, Place place, const Token& token, const Row& gradient,
                      Sums& sums) {
  Row raw;
  read_row(problem.g, place, problem.key_dim, 0, raw);
  const int32_t head = problem.g.head_of(place.head);
  const double rate = std::exp(parameter(problem.a_log, head, 0));
  for (int32_t i = 0; i < problem.key_dim; ++i) {
    const double biased = raw[i] + parameter(problem.dt_bias, head, i);
    const double g = uncapped_gate(problem, raw[i], place.head, i);
    double d_raw = g > token.log_decay[i] ? 0 : gradient[i];
    // An infinite gate has no gradient; leaving it out avoids 0 x inf.
    if (problem.gate_activation == DELTARULE_GATE_SOFTPLUS && d_raw != 0) {
      sums.a_log.add(head, i, d_raw * g);
      d_raw *= -rate * sigmoid(biased);
    } else if (problem.gate_activation == DELTARULE_GATE_BOUNDED) {
      d_raw *= g * sigmoid(-rate * biased) * rate;
      sums.a_log.add(head, i, d_raw == 0 ? 0 : d_raw * biased);
    }
    sums.g.add(place, i, d_raw);
    sums.dt_bias.add(head, i, d_raw);
  }
}

void add_token(const Problem& problem, Place place, const Token& token, const Token& gradient,
               Sums& sums) {
  const auto beta_slope = [&](double beta) {
    const double top = problem.beta_activation == DELTARULE_BETA_DOUBLE_SIGMOID ? 2 : 1;
    return problem.beta_activation == DELTARULE_BETA_IDENTITY ? 1 : beta * (1 - beta / top);
  };
  add_through_norm(problem, problem.q, place, gradient.q, sums.q);
  add_through_norm(problem, problem.k, place, gradient.k, sums.k);
  add_through_gate(problem, place, token, gradient.log_decay, sums);
  for (int32_t i = 0; i < problem.key_dim; ++i) {
    sums.beta.add(place, i, gradient.erase[i] * beta_slope(token.erase[i]));
  }
  for (int32_t j = 0; j < problem.value_dim; ++j) {
    sums.v.add(place, j, gradient.v[j]);
    if (problem.w.present()) {
      sums.w.add(place, j, gradient.write[j]);
    } else {
      sums.beta.add(place, 0, gradient.write[j] * beta_slope(token.write[j]));
    }
  }
}

// Keeps the state at the start of each stretch of tokens, and replays a stretch to go back over it.
void run_head(const Problem& problem, const Gradients& gradients, const Sequence& sequence,
              int64_t index, int32_t head, Sums& sums) {
  using Matrix = std::vector<double>;
  constexpr int64_t kStretch = 32;
  const auto place = [&](int64_t token) {
    return Place{sequence.batch, sequence.first_row + token, head};
  };
  Matrix state(static_cast<size_t>(problem.key_dim) * problem.value_dim);
  Matrix adjoint = state;
  if (const StateView& view = problem.initial_state; view.present()) {
    read_state(problem, view, view.offset(index, head), state);
  }
  if (const StateView& view = gradients.final_state; view.present() && !sequence.skipped) {
    read_state(problem, view, view.offset(index, head), adjoint);
  }

  std::vector<Matrix> starts;
  for (int64_t token = 0; token < sequence.length; ++token) {
    if (token % kStretch == 0) {
      starts.push_back(state);
    }
    advance(problem, read_token(problem, place(token)), state);
  }
  std::vector<Matrix> states(kStretch);
  for (int64_t first = (std::ssize(starts) - 1) * kStretch; first >= 0; first -= kStretch) {
    const int64_t count = std::min(kStretch, sequence.length - first);
    state = starts[first / kStretch];
    for (int64_t step = 0; step < count; ++step) {
      states[step] = state;
      advance(problem, read_token(problem, place(first + step)), state);
    }
    for (int64_t step = count - 1; step >= 0; --step) {
      const Place here = place(first + step);
      const Token token = read_token(problem, here);
      Row d_out;
      read_row(gradients.out, here, problem.value_dim, 0, d_out);
      add_token(problem, here, token, retreat(problem, token, d_out, states[step], adjoint), sums);
    }
  }
  if (const StateView& view = gradients.initial_state; view.present()) {
    write_state(problem, view, view.offset(index, head), adjoint);
  }
}

}  // namespace

Status backward(const Problem& problem, const Gradients& gradients) {
  Sums sums{.q = {problem, gradients.q, problem.key_dim},
            .k = {problem, gradients.k, problem.key_dim},
            .v = {problem, gradients.v, problem.value_dim},
            .g = {problem, gradients.g, problem.key_dim},
            .beta = {problem, gradients.beta, problem.key_dim},
            .w = {problem, gradients.w, problem.value_dim},
            .a_log = {problem, gradients.a_log},
            .dt_bias = {problem, gradients.dt_bias}};
  for (int64_t index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = resolve_sequence(problem, index);
    for (int32_t head = 0; head < problem.value_heads; ++head) {
      run_head(problem, gradients, sequence, index, head, sums);
    }
  }
  for (const TokenSum* sum : {&sums.q, &sums.k, &sums.v, &sums.g, &sums.beta, &sums.w}) {
    sum->write();
  }
  sums.a_log.write();
  sums.dt_bias.write();
  return {};
}

}  // namespace deltarule::detail::reference
