// The reference for a drop-in. A test gathers dense operands by the original kernel's own index
// arithmetic, so it shares no stride or option with the adapter that it checks.
#pragma once

#include "support.hpp"

namespace deltarule::test {

// One head of one sequence, as GDN-2: each operand is [T, channels], and the state is [K, V].
struct Head {
  Head(int64_t keys, int64_t values) : key_dim(keys), value_dim(values) {}

  int64_t key_dim;
  int64_t value_dim;
  Floats q, k, v, g, erase, write, state;
  Floats out, token_states;

  // Fills `out`, advances `state`, and keeps every token's state if asked.
  void run(double scale, float state_limit = 0, bool keep_token_states = false) {
    const int64_t tokens = std::ssize(q) / key_dim;
    const auto keys = [&](Floats& rows) { return View(rows.data(), {1, tokens, 1, key_dim}); };
    const auto values = [&](Floats& rows) { return View(rows.data(), {1, tokens, 1, value_dim}); };
    out.resize(v.size());
    Args args(keys(q), keys(k), values(v), values(out));
    args.g = keys(g);
    args.beta = keys(erase);
    args.w = values(write);
    args.initial_state = args.final_state = View(state.data(), {1, 1, key_dim, value_dim});
    args.algorithm = DELTARULE_ALGORITHM_REFERENCE;
    args.set_scale(scale);
    if (state_limit > 0) {
      args.set_state_limit(state_limit);
    }
    if (keep_token_states) {
      token_states.resize(tokens * state.size());
      args.token_states = View(token_states.data(), {1, tokens, 1, key_dim, value_dim});
    }
    forward(args);
  }
};

inline void append(Floats& operand, const Floats& source, int64_t first, int64_t count) {
  operand.insert(operand.end(), source.begin() + first, source.begin() + first + count);
}

inline void repeat(Floats& operand, float value, int64_t count) {
  operand.insert(operand.end(), count, value);
}

// `dst` is the output's `out_size` elements, then states. Each part meets the bound on its own.
inline void expect_dst_near(const Floats& actual, const Floats& expected, int64_t out_size,
                            double bound = kOrdinaryBound) {
  const std::span got(actual);
  const std::span wanted(expected);
  EXPECT_LE(relative_error(got.first(out_size), wanted.first(out_size)), bound) << "output";
  EXPECT_LE(relative_error(got.subspan(out_size), wanted.subspan(out_size)), bound) << "state";
}

}  // namespace deltarule::test
