// ik_llama.cpp's delta net, mapped onto deltarule_forward. Strides count elements.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "deltarule/deltarule.hpp"

namespace deltarule::adapters::ik {

struct Sizes {
  // Refuses sizes that no call has.
  Sizes(int64_t head_dim, int64_t n_tokens, int64_t n_heads, int64_t ratio, int repeat_type,
        int64_t n_seqs);

  [[nodiscard]] int64_t out_floats() const { return sequences * tokens * heads * dim; }
  [[nodiscard]] int64_t state_floats() const { return sequences * heads * dim * dim; }

  int64_t dim, tokens, heads, gqa_ratio, sequences;
  bool tiled;
};

struct Operands {
  const float *q, *k, *v, *g, *beta, *state_in;
  float *out, *state_out;
};

// In ggml's order, innermost first.
using RowStrides = std::array<size_t, 3>;    // token, head, sequence
using DecayStrides = std::array<size_t, 4>;  // token, channel, head, sequence

deltarule_args gdn(const Sizes& sizes, const Operands& operands, RowStrides v);
deltarule_args kda(const Sizes& sizes, const Operands& operands, RowStrides v, DecayStrides g,
                   RowStrides beta);

// The states of `count` tokens, each `stride` after the last.
deltarule_tensor token_states(const Sizes& sizes, float* first, int64_t count, int64_t stride);

// The states after every token but the last. They are not wanted if `first` is null.
struct Snapshots {
  float* first;
  int64_t stride;
};

void run(const Sizes& sizes, const deltarule_args& args, Snapshots snapshots,
         const deltarule_context* context);

// Runs the heads of thread `ith` of `nth` on the calling thread.
void run_share(const Sizes& sizes, const deltarule_args& args, Snapshots snapshots, int ith,
               int nth);

}  // namespace deltarule::adapters::ik
