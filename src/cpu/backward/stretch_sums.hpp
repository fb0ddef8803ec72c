// Takes the gradients of Token fields back through the gates, activations and norms, and sums them
// over sibling heads. A scalar gate's gradient stays spread over one vector until it is stored.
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
    bool last_sibling;

    // Whether no later sibling adds to this gradient.
    [[nodiscard]] bool completes(const TokenView& gradient) const {
      return last_sibling || gradient.heads == problem.value_heads;
    }
  };

  // Token `index` of the chunk is token `row` of the stretch. Stores the sums that it completes.
  void add(const Place& place, int row, const Token& token, const ChunkGradients& chunk, int index);

  // Moves the stretch's terms of the parameters' gradients to the group.
  void pass_parameters(const Place& place, const Group& group);

 private:
  using Row = float[kRowFloats];

  void add_decay_gate(const Place& place, int row, const Token& token, const float* d_log_decay,
                      float* d_gate);

  // All zero between groups.
  Row q_[kStretch], k_[kStretch], g_[kStretch], beta_[kStretch], w_[kStretch];
  Row a_log_, dt_bias_;
};

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
