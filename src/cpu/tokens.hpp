// Reads tokens into the one form that the kernels take. Types, strides, norms, activations and
// variants all end here: every variant is GDN-2 with some gates repeated.
#pragma once

#include "cpu/simd/tile.hpp"
#include "cpu/work.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

// Key and value axes are padded to a multiple of this, so that kernels have no ragged edges.
inline constexpr int kPadding = kLanes;

// The extra quarter spreads consecutive rows over all sets of the L1 cache.
inline constexpr int kRowFloats = DELTARULE_MAX_HEAD_DIM + DELTARULE_MAX_HEAD_DIM / 4;

// Padding is zero in all but `decay`, where it lies in [0, 1] or repeats a real channel.
struct alignas(kCacheLine) Token {
  float query[kRowFloats];  // scale * q
  float key[kRowFloats];    // k
  float erase[kRowFloats];  // b * k
  float decay[kRowFloats];  // exp(g)
  float value[kRowFloats];  // w * v, from the work's first column on
};

// The rows of one head of one sequence in a tensor.
struct TokenRows {
  char* first = nullptr;
  int64_t stride_bytes = 0;
  int32_t dtype = 0;
  int32_t count = 0;  // elements in a row: 0 if the tensor is absent

  TokenRows(const TokenView& view, const Work& work, int first_channel, int channels);
  [[nodiscard]] char* at(int64_t token) const { return first + token * stride_bytes; }
};

// One number for each token of a chunk.
struct alignas(kCacheLine) TokenScalars {
  float at[round_up(kChunkTokens, kLanes)];
};

// What is still to be applied to q and k after read_unscaled.
struct RowFactors {
  TokenScalars query;  // scale, and the L2 norm
  TokenScalars key;    // the L2 norm
};

// A chunk's values, updates or outputs, for one register tile of columns.
struct alignas(kCacheLine) ValueTile {
  float at[kChunkTokens][kTileColumns];
};

class TokenStream {
 public:
  TokenStream(const Problem& problem, const Work& work);

  // Reads at most kChunkTokens tokens, from position `first` of the sequence.
  void read(int64_t first, int count, Token* tokens) const;
  void write_output(int64_t token, const float* row) const;

  // The same in pieces, for whole chunks. `betas` is unused with per-channel gates.
  void read_betas(int64_t first, int count, TokenScalars& betas) const;
  void read_scalar_decays(int64_t first, int count, TokenScalars& decays) const;
  void read_key_side(int64_t first, int count, const TokenScalars& betas, Token* tokens) const;
  // For Variant::kScalar, in place of read_key_side: only q and k, as they came.
  void read_unscaled(int64_t first, Token* tokens, RowFactors& factors) const;
  void read_values(int64_t first, int column, const TokenScalars& betas, ValueTile& values) const;
  void write_outputs(int64_t first, int column, const ValueTile& outputs) const;

  static constexpr int kTensors = 7;
  [[nodiscard]] const TokenRows& tensor(int index) const {
    const TokenRows* const tensors[kTensors] = {&q_, &k_, &v_, &g_, &beta_, &w_, &out_};
    return *tensors[index];
  }

  [[nodiscard]] float gate_rate() const { return gate_rate_; }
  [[nodiscard]] const float* gate_bias() const { return gate_bias_; }

 private:
  void read_query_and_key(int64_t position, Token& token) const;
  void read_channel_decay(int64_t position, Token& token) const;
  void read_channel_erase(int64_t position, Token& token) const;

  const Problem& problem_;
  TokenRows q_, k_, v_, g_, beta_, w_, out_;
  float gate_rate_ = 1;  // exp(a_log)
  alignas(kCacheLine) float gate_bias_[DELTARULE_MAX_HEAD_DIM];
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
