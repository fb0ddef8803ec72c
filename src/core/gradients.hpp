// The checked description of a backward call's gradients, which goes with a Problem.
#pragma once

#include <initializer_list>

#include "core/sequence.hpp"

namespace deltarule::detail {

struct Gradients {
  TokenView out;
  StateView final_state;

  TokenView q, k, v, g, beta, w;
  ParameterView a_log, dt_bias;  // written, though the view is const
  StateView initial_state;

  [[nodiscard]] DELTARULE_SHARED bool wants_parameters() const {
    return a_log.present() || dt_bias.present();
  }
  // The initial state's gradient alone needs none of the forward's states.
  [[nodiscard]] DELTARULE_SHARED bool needs_states() const {
    return q.present() || k.present() || v.present() || g.present() || beta.present() ||
           w.present() || wants_parameters();
  }

  // Calls body(view, its channels if it is per channel) for each gradient with a row per token.
  template <typename Body>
  DELTARULE_SHARED void for_token_gradients(const Problem& problem, const Body& body) const {
    for (const TokenView* view : {&q, &k, &v, &g, &beta, &w}) {
      body(*view, view == &v || view == &w ? problem.value_dim : problem.key_dim);
    }
  }
};

// Those of the convolution and the gated norm.
struct LayerGradients {
  ChannelView final_history;

  ChannelView conv_weight, conv_bias, history, norm_weight;
  TokenView norm_gate;
};

// Under this log decay, a gate's own gradient is smaller than the rounding of the terms that cancel
// in it. It is then exactly zero, so that a huge gate cannot magnify noise into a_log's gradient.
inline constexpr float kNegligibleLogDecay = -24;

}  // namespace deltarule::detail
