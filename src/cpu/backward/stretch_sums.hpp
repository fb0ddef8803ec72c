// Takes the gradients of Token fields back through the gates, activations and norms, and sums them
// over sibling heads. A scalar gate is treated as one that is repeated over channels.
#pragma once

#include "cpu/backward/group.hpp"
#include "cpu/backward/products.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

// The tokens between two of the states that the first sweep keeps.
inline constexpr int kStretch = 64;

class alignas(kCacheLine) StretchSums {
 public:
  struct Place {
    const Problem& problem;
    const Gradients& gradients;
    const Work& work;
    const TokenStream& stream;
    int64_t first;  // token of the stretch
  };

  // Token `index` of the chunk is token `row` of the stretch.
  void add(const Place& place, int row, const Token& token, const ChunkGradients& chunk, int index);

  // Stores and clears every sum that no later sibling adds to.
  void write(const Place& place, int rows, bool last_sibling, const Group& group);

 private:
  using Row = float[kRowFloats];

  void add_decay_gate(const Place& place, int row, const Token& token, const float* d_log_decay);

  // All zero between groups.
  Row q_[kStretch], k_[kStretch], v_[kStretch], g_[kStretch], beta_[kStretch], w_[kStretch];
  Row a_log_, dt_bias_;
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
