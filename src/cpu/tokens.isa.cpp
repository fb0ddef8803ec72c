#include "cpu/tokens.hpp"

#include "cpu/simd/convert.hpp"
#include "cpu/simd/math.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

// One scalar gate for each token of a chunk, so that a single vector activates them all.
constexpr int kGateFloats = round_up(kChunkTokens, kLanes);

void read_row(const TokenRows& rows, int64_t token, float* row) {
  load_row(rows.at(token), rows.dtype, 0, rows.count, row);
}

void read_scalars(const TokenRows& rows, int64_t first, int count, float* scalars) {
  for (int token = 0; token < count; ++token) {
    scalars[token] = load_element(rows.at(first + token), rows.dtype, 0);
  }
}

void scale_row(const float* row, float factor, int count, float* scaled) {
  for (int index = 0; index < count; index += kLanes) {
    store(scaled + index, load(row + index) * factor);
  }
}

float inverse_norm(const float* row, int count) {
  Floats squares{};
  for (int index = 0; index < count; index += kLanes) {
    squares = multiply_add(load(row + index), load(row + index), squares);
  }
  return 1.0F / __builtin_sqrtf(sum(squares) + static_cast<float>(kL2NormEpsilon));
}

int gate_channels(const TokenView& gate, int channels) { return gate.per_channel ? channels : 1; }

}  // namespace

TokenRows::TokenRows(const TokenView& view, const Work& work, int first_channel, int channels) {
  if (view.present()) {
    const int bytes = element_bytes(view.dtype);
    const int64_t offset = view.offset(work.sequence.batch, work.sequence.first_row, work.head);
    first = static_cast<char*>(view.data) + (offset + first_channel) * bytes;
    stride_bytes = view.token_stride * bytes;
    dtype = view.dtype;
    count = channels;
  }
}

TokenStream::TokenStream(const Problem& problem, const Work& work)
    : problem_(problem),
      q_(problem.q, work, 0, problem.key_dim),
      k_(problem.k, work, 0, problem.key_dim),
      v_(problem.v, work, work.first_column, work.columns),
      g_(problem.g, work, 0, gate_channels(problem.g, problem.key_dim)),
      beta_(problem.beta, work, 0, gate_channels(problem.beta, problem.key_dim)),
      w_(problem.w, work, work.first_column, work.columns),
      out_(problem.out, work, work.first_column, work.columns) {
  const int64_t gate_head = problem.g.head_of(work.head);
  if (const ParameterView& a_log = problem.a_log; a_log.present()) {
    gate_rate_ =
        exp(broadcast(load_element(a_log.data, a_log.dtype, gate_head * a_log.head_stride)))[0];
  }
  const ParameterView& bias = problem.dt_bias;
  const int64_t bias_offset = gate_head * bias.head_stride;
  if (bias.channel_stride == 1 && bias.dtype != DELTARULE_F64) {
    load_row(bias.data, bias.dtype, bias_offset, g_.count, gate_bias_);
    return;
  }
  const float shared = bias.present() ? load_element(bias.data, bias.dtype, bias_offset) : 0.0F;
  for (int channel = 0; channel < g_.count; channel += kLanes) {
    store(gate_bias_ + channel, broadcast(shared));
  }
  for (int channel = 1; bias.channel_stride != 0 && channel < g_.count; ++channel) {
    gate_bias_[channel] =
        load_element(bias.data, bias.dtype, bias_offset + channel * bias.channel_stride);
  }
}

DELTARULE_INLINE Floats TokenStream::decay_of(Floats raw, Floats bias) const {
  Floats log_decay = raw;
  if (problem_.gate_activation == DELTARULE_GATE_SOFTPLUS) {
    log_decay = -gate_rate_ * softplus(raw + bias);
  } else if (problem_.gate_activation == DELTARULE_GATE_BOUNDED) {
    log_decay = problem_.gate_lower_bound * sigmoid(gate_rate_ * (raw + bias));
  }
  return exp(at_most(log_decay, broadcast(problem_.gate_cap)));
}

DELTARULE_INLINE Floats TokenStream::erase_gate_of(Floats raw) const {
  if (problem_.beta_activation == DELTARULE_BETA_IDENTITY) {
    return raw;
  }
  return (problem_.beta_activation == DELTARULE_BETA_SIGMOID ? 1.0F : 2.0F) * sigmoid(raw);
}

void TokenStream::read_query_and_key(int64_t position, Token& token) const {
  const int keys = problem_.key_dim;
  read_row(q_, position, token.query);
  read_row(k_, position, token.key);
  auto query_scale = static_cast<float>(problem_.scale);
  if (problem_.l2_norm) {
    query_scale *= inverse_norm(token.query, keys);
    scale_row(token.key, inverse_norm(token.key, keys), keys, token.key);
  }
  scale_row(token.query, query_scale, keys, token.query);
}

void TokenStream::read_decays(int64_t first, int count, Token* tokens) const {
  const int keys = problem_.key_dim;
  if (problem_.g.per_channel) {
    for (int token = 0; token < count; ++token) {
      float* decay = tokens[token].decay;
      read_row(g_, first + token, decay);
      for (int channel = 0; channel < keys; channel += kLanes) {
        store(decay + channel, decay_of(load(decay + channel), load(gate_bias_ + channel)));
      }
    }
    return;
  }
  float decays[kGateFloats] = {};
  if (problem_.g.present()) {
    read_scalars(g_, first, count, decays);
    for (int token = 0; token < count; token += kLanes) {
      store(decays + token, decay_of(load(decays + token), broadcast(gate_bias_[0])));
    }
  }
  for (int token = 0; token < count; ++token) {
    const Floats decay = broadcast(problem_.g.present() ? decays[token] : 1.0F);
    for (int channel = 0; channel < keys; channel += kLanes) {
      store(tokens[token].decay + channel, decay);
    }
  }
}

void TokenStream::read_scalar_gated(int64_t first, int count, Token* tokens) const {
  float betas[kGateFloats] = {};
  if (problem_.beta.present()) {
    read_scalars(beta_, first, count, betas);
    for (int token = 0; token < count; token += kLanes) {
      store(betas + token, erase_gate_of(load(betas + token)));
    }
  }
  for (int index = 0; index < count; ++index) {
    Token& token = tokens[index];
    const float beta = problem_.beta.present() ? betas[index] : 1.0F;
    read_row(v_, first + index, token.value);
    scale_row(token.key, beta, problem_.key_dim, token.erase);
    scale_row(token.value, beta, v_.count, token.value);
  }
}

void TokenStream::read_channel_gated(int64_t position, Token& token) const {
  read_row(v_, position, token.value);
  read_row(w_, position, token.erase);
  for (int column = 0; column < v_.count; column += kLanes) {
    store(token.value + column, load(token.value + column) * load(token.erase + column));
  }
  read_row(beta_, position, token.erase);
  for (int channel = 0; channel < beta_.count; channel += kLanes) {
    store(token.erase + channel,
          erase_gate_of(load(token.erase + channel)) * load(token.key + channel));
  }
}

void TokenStream::read(int64_t first, int count, Token* tokens) const {
  read_decays(first, count, tokens);
  for (int token = 0; token < count; ++token) {
    read_query_and_key(first + token, tokens[token]);
  }
  if (problem_.variant != Variant::kChannelGates) {
    read_scalar_gated(first, count, tokens);
    return;
  }
  for (int token = 0; token < count; ++token) {
    read_channel_gated(first + token, tokens[token]);
  }
}

void TokenStream::write_output(int64_t token, const float* row) const {
  store_row(out_.at(token), out_.dtype, 0, out_.count, row);
}

void TokenStream::prefetch(int64_t token, int piece) const {
  static constexpr TokenRows TokenStream::*kTensors[kPieces] = {
      &TokenStream::q_,    &TokenStream::k_, &TokenStream::v_,  &TokenStream::g_,
      &TokenStream::beta_, &TokenStream::w_, &TokenStream::out_};
  const TokenRows& rows = this->*kTensors[piece];
  const int bytes = rows.count * element_bytes(rows.dtype);
  for (int byte = 0; byte < bytes; byte += kCacheLine) {
    __builtin_prefetch(rows.at(token) + byte, 0, 2);
  }
  if (bytes > 0) {
    __builtin_prefetch(rows.at(token) + bytes - 1, 0, 2);
  }
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
