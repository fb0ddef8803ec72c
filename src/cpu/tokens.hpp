// Reads tokens into the one form that the kernels take. Types, strides, norms, activations and
// variants all end here: every variant is GDN-2 with some gates repeated.
#pragma once

#include "cpu/simd/vector.hpp"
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

class TokenStream {
 public:
  TokenStream(const Problem& problem, const Work& work);

  // Reads at most kChunkTokens tokens, from position `first` of the sequence.
  void read(int64_t first, int count, Token* tokens) const;
  void write_output(int64_t token, const float* row) const;

  // Starts to fetch one tensor's row of a token: `piece` is in [0, kPieces).
  void prefetch(int64_t token, int piece) const;
  static constexpr int kPieces = 7;

 private:
  void read_query_and_key(int64_t position, Token& token) const;
  void read_decays(int64_t first, int count, Token* tokens) const;
  void read_scalar_gated(int64_t first, int count, Token* tokens) const;
  void read_channel_gated(int64_t position, Token& token) const;
  [[nodiscard]] Floats decay_of(Floats raw, Floats bias) const;
  [[nodiscard]] Floats erase_gate_of(Floats raw) const;

  const Problem& problem_;
  TokenRows q_, k_, v_, g_, beta_, w_, out_;
  float gate_rate_ = 1;  // exp(a_log)
  alignas(kCacheLine) float gate_bias_[DELTARULE_MAX_HEAD_DIM];
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
