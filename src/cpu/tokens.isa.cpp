#include "cpu/tokens.hpp"

#include "cpu/simd/convert.hpp"
#include "cpu/simd/math.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {
namespace {

template <typename Visitor>
DELTARULE_INLINE void read_vectors(const TokenRows& rows, int64_t token, Visitor visitor) {
  for_each_vector(rows.at(token), rows.dtype, rows.count, visitor);
}

DELTARULE_INLINE void read_scaled(const TokenRows& rows, int64_t token, float factor, float* row) {
  read_vectors(rows, token,
               [=](int64_t offset, Floats vector) { store(row + offset, vector * factor); });
}

// Returns the squares of the row, still to be summed over the lanes.
DELTARULE_INLINE Floats read_with_squares(const TokenRows& rows, int64_t token, float* row) {
  Floats squares{};
  read_vectors(rows, token, [&](int64_t offset, Floats vector) {
    store(row + offset, vector);
    squares = multiply_add(vector, vector, squares);
  });
  return squares;
}

// A token to a lane, so that one vector activates the gates of many.
template <typename Activate>
DELTARULE_INLINE void read_scalars(const TokenRows& rows, int64_t first, int count,
                                   TokenScalars& scalars, Activate activate) {
  for (int group = 0; group < count; group += kLanes) {
    if (rows.count == 0) {
      store(scalars.at + group, broadcast(1.0F));
      continue;
    }
    Floats raw{};
    for (int lane = 0; lane < smaller(kLanes, count - group); ++lane) {
      const char* element = rows.at(first + group + lane);
      const float gate = rows.dtype == DELTARULE_F32 ? *reinterpret_cast<const float*>(element)
                                                     : load_element(element, rows.dtype, 0);
      raw = lane_numbers() == lane ? broadcast(gate) : raw;
    }
    store(scalars.at + group, activate(raw));
  }
}

DELTARULE_INLINE void scale_row(const float* row, float factor, int count, float* scaled) {
  for (int index = 0; index < count; index += kLanes) {
    store(scaled + index, load(row + index) * factor);
  }
}

float inverse_norm(float squares) {
  return 1.0F / __builtin_sqrtf(squares + static_cast<float>(kL2NormEpsilon));
}

DELTARULE_INLINE Floats decay_of(const Problem& problem, Floats raw, float rate, Floats bias) {
  Floats log_decay = raw;
  if (problem.gate_activation == DELTARULE_GATE_SOFTPLUS) {
    log_decay = -rate * softplus(raw + bias);
  } else if (problem.gate_activation == DELTARULE_GATE_BOUNDED) {
    log_decay = problem.gate_lower_bound * sigmoid(rate * (raw + bias));
  }
  return exp(at_most(log_decay, broadcast(problem.gate_cap)));
}

DELTARULE_INLINE Floats erase_gate_of(const Problem& problem, Floats raw) {
  if (problem.beta_activation == DELTARULE_BETA_IDENTITY) {
    return raw;
  }
  return (problem.beta_activation == DELTARULE_BETA_SIGMOID ? 1.0F : 2.0F) * sigmoid(raw);
}

// Calls visitor(token, offset, vector) over a tile of columns, with zeros past the row's end.
template <typename Visitor>
DELTARULE_INLINE void read_tile(const TokenRows& rows, int64_t first, int column, Visitor visitor) {
  const int width = rows.count - column;
  with_elements(rows.at(first), rows.dtype, [&](const auto* row) DELTARULE_INLINE_LAMBDA {
    const int64_t stride = rows.stride_bytes / static_cast<int64_t>(sizeof *row);
    row += column;
    for (int token = 0; token < kChunkTokens; ++token, row += stride) {
      if (kTileColumns < width) {
        __builtin_prefetch(row + kTileColumns);  // the next tile, from L2
      }
      DELTARULE_UNROLL
      for (int offset = 0; offset < kTileColumns; offset += kLanes) {
        if (offset + kLanes <= width) [[likely]] {
          visitor(token, offset, load(row + offset));
        } else {
          visitor(token, offset,
                  offset < width ? load_first(row + offset, width - offset) : Floats{});
        }
      }
    }
  });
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
    const float rate =
        exp(broadcast(load_element(a_log.data, a_log.dtype, gate_head * a_log.head_stride)))[0];
    gate_rate_ = rate > kLargestGateRate ? kLargestGateRate : rate;
  }
  const ParameterView& bias = problem.dt_bias;
  const int64_t bias_offset = gate_head * bias.head_stride;
  if (bias.channel_stride == 1 && bias.dtype != DELTARULE_F64) {
    load_row(bias.data, bias.dtype, bias_offset, g_.count, gate_bias_);
    return;
  }
  const float shared = bias.present() ? load_element(bias.data, bias.dtype, bias_offset) : 0.0F;
  fill(gate_bias_, g_.count, shared);
  for (int channel = 1; bias.channel_stride != 0 && channel < g_.count; ++channel) {
    gate_bias_[channel] =
        load_element(bias.data, bias.dtype, bias_offset + channel * bias.channel_stride);
  }
}

void TokenStream::read_scalar_decays(int64_t first, int count, TokenScalars& decays) const {
  read_scalars(g_, first, count, decays, [this](Floats raw) {
    return decay_of(problem_, raw, gate_rate_, broadcast(gate_bias_[0]));
  });
}

void TokenStream::read_betas(int64_t first, int count, TokenScalars& betas) const {
  if (problem_.variant != Variant::kChannelGates) {
    read_scalars(beta_, first, count, betas,
                 [this](Floats raw) { return erase_gate_of(problem_, raw); });
  }
}

DELTARULE_INLINE void TokenStream::read_query_and_key(int64_t position, Token& token) const {
  const auto scale = static_cast<float>(problem_.scale);
  if (!problem_.l2_norm) {
    read_scaled(q_, position, scale, token.query);
    read_scaled(k_, position, 1.0F, token.key);
    return;
  }
  const float query_squares = sum(read_with_squares(q_, position, token.query));
  const float key_squares = sum(read_with_squares(k_, position, token.key));
  scale_row(token.query, scale * inverse_norm(query_squares), q_.count, token.query);
  scale_row(token.key, inverse_norm(key_squares), k_.count, token.key);
}

DELTARULE_INLINE void TokenStream::read_channel_decay(int64_t position, Token& token) const {
  read_vectors(g_, position, [&](int64_t channel, Floats raw) DELTARULE_INLINE_LAMBDA {
    store(token.decay + channel, decay_of(problem_, raw, gate_rate_, load(gate_bias_ + channel)));
  });
}

DELTARULE_INLINE void TokenStream::read_channel_erase(int64_t position, Token& token) const {
  read_vectors(beta_, position, [&](int64_t channel, Floats raw) DELTARULE_INLINE_LAMBDA {
    store(token.erase + channel, erase_gate_of(problem_, raw) * load(token.key + channel));
  });
}

void TokenStream::read_key_side(int64_t first, int count, const TokenScalars& betas,
                                Token* tokens) const {
  const bool channel_decay = problem_.g.per_channel;
  TokenScalars decays;
  read_scalar_decays(first, channel_decay ? 0 : count, decays);
  for (int index = 0; index < count; ++index) {
    Token& token = tokens[index];
    read_query_and_key(first + index, token);
    if (problem_.variant == Variant::kChannelGates) {
      read_channel_erase(first + index, token);
    } else {
      scale_row(token.key, betas.at[index], k_.count, token.erase);
    }
    if (channel_decay) {
      read_channel_decay(first + index, token);
    } else {
      const bool is_spared = problem_.single_decay && first + index > 0;
      fill(token.decay, k_.count, is_spared ? 1.0F : decays.at[index]);
    }
  }
}

void TokenStream::read(int64_t first, int count, Token* tokens) const {
  const bool channel_gates = problem_.variant == Variant::kChannelGates;
  TokenScalars betas;
  read_betas(first, count, betas);
  read_key_side(first, count, betas, tokens);
  for (int index = 0; index < count; ++index) {
    float* value = tokens[index].value;
    read_scaled(v_, first + index, channel_gates ? 1.0F : betas.at[index], value);
    if (channel_gates) {
      read_vectors(w_, first + index, [value](int64_t column, Floats write) {
        store(value + column, write * load(value + column));
      });
    }
  }
}

void TokenStream::read_values(int64_t first, int column, const TokenScalars& betas,
                              ValueTile& values) const {
  const bool channel_gates = problem_.variant == Variant::kChannelGates;
  read_tile(v_, first, column, [&](int token, int offset, Floats value) {
    store(values.at[token] + offset, channel_gates ? value : value * betas.at[token]);
  });
  if (channel_gates) {
    read_tile(w_, first, column, [&](int token, int offset, Floats write) {
      store(values.at[token] + offset, write * load(values.at[token] + offset));
    });
  }
}

void TokenStream::write_outputs(int64_t first, int column, const ValueTile& outputs) const {
  const int width = out_.count - column;
  with_elements(out_.at(first), out_.dtype, [&](auto* row) DELTARULE_INLINE_LAMBDA {
    const int64_t stride = out_.stride_bytes / static_cast<int64_t>(sizeof *row);
    row += column;
    for (int token = 0; token < kChunkTokens; ++token, row += stride) {
      DELTARULE_UNROLL
      for (int offset = 0; offset < kTileColumns; offset += kLanes) {
        if (offset + kLanes <= width) [[likely]] {
          store(row + offset, load(outputs.at[token] + offset));
        } else if (offset < width) {
          store_first(row + offset, load(outputs.at[token] + offset), width - offset);
        }
      }
    }
  });
}

void TokenStream::read_unscaled(int64_t first, Token* tokens, RowFactors& factors) const {
  constexpr int kNorms = 2 * kChunkTokens;
  Floats squares[kNorms];
  for (int token = 0; token < kChunkTokens; ++token) {
    squares[token] = read_with_squares(q_, first + token, tokens[token].query);
    squares[kChunkTokens + token] = read_with_squares(k_, first + token, tokens[token].key);
  }
  float norms[kNorms];
  fill(norms, kNorms, 1.0F);
  if (problem_.l2_norm) {
    for (int row = 0; row < kNorms; row += kLanes) {
      store(norms + row, row_sums(squares + row));
    }
    for (float& norm : norms) {
      norm = inverse_norm(norm);
    }
  }
  for (int token = 0; token < kChunkTokens; ++token) {
    factors.query.at[token] = static_cast<float>(problem_.scale) * norms[token];
    factors.key.at[token] = norms[kChunkTokens + token];
  }
}

void TokenStream::write_output(int64_t token, const float* row) const {
  store_row(out_.at(token), out_.dtype, 0, out_.count, row);
}

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
