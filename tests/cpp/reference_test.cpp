// The oracle against results worked out from the formulas. The Python tests compare it with
// transformers' functions.
#include <array>

#include "core/elements.hpp"
#include "support.hpp"

namespace deltarule::test {
namespace {

using detail::load_double;
using detail::store_double;

// One token, one head, K = V = 2.
struct OneToken {
  std::array<double, 2> q{1, 2}, k{3, -1}, v{4, 8}, g{}, beta{0.5, 2}, w{1, 0.25}, out{};
  std::array<double, 4> state{2, 4, 8, 16};
  Args args{row(q), row(k), row(v), row(out)};

  OneToken() {
    args.algorithm = DELTARULE_ALGORITHM_REFERENCE;
    args.initial_state = args.final_state = View(state.data(), {1, 1, 2, 2});
    args.set_scale(1);
  }
  static View<double, 4> row(std::array<double, 2>& values) {
    return {values.data(), {1, 1, 1, 2}};
  }
  static View<double, 3> scalar(std::array<double, 2>& values) {
    return {values.data(), {1, 1, 1}};
  }

  void expect(const std::array<double, 2>& expected_out,
              const std::array<double, 4>& expected_state) {
    forward(args);
    for (size_t index = 0; index < state.size(); ++index) {
      EXPECT_NEAR(out[index / 2], expected_out[index / 2], 1e-12);
      EXPECT_NEAR(state[index], expected_state[index], 1e-12);
    }
  }
};

TEST(Reference, Gdn) {
  OneToken token;
  token.g[0] = std::log(0.5);
  token.args.g = OneToken::scalar(token.g);
  token.args.beta = OneToken::scalar(token.beta);
  // S = [1 2; 4 8], S^T k = (-1, -2), u = (2.5, 5).
  token.expect({11.5, 23}, {8.5, 17, 1.5, 3});
}

TEST(Reference, Gdn2) {
  OneToken token;
  token.g = {std::log(0.5), std::log(0.25)};
  token.args.g = OneToken::row(token.g);
  token.args.beta = OneToken::row(token.beta);
  token.args.w = OneToken::row(token.w);
  // S = [1 2; 2 4], b * k = (1.5, -2), S^T (b * k) = (-2.5, -5), u = (6.5, 7).
  token.expect({11.5, 17}, {20.5, 23, -4.5, -3});
}

TEST(Reference, InfiniteDecayResetsAChannel) {
  OneToken token;
  token.g = {0, -INFINITY};
  token.args.g = OneToken::row(token.g);
  // S = [2 4; 0 0], u = (-2, -4).
  token.expect({0, 0}, {-4, -8, 2, 4});
}

TEST(Reference, TheLimitAppliesAfterTheOutput) {
  OneToken token;
  token.g[0] = 9;
  token.args.g = OneToken::scalar(token.g);
  token.args.set_gate_cap(0);
  token.args.set_state_limit(10);
  // u = (6, 12), S = [20 40; 2 4].
  token.expect({24, 48}, {10, 10, 2, 4});
}

TEST(Reference, FusedGates) {
  for (const auto activation : {DELTARULE_GATE_SOFTPLUS, DELTARULE_GATE_BOUNDED}) {
    // Each halves the state: softplus(0) = log 2, and sigmoid(2 * log(3) / 2) = 3 / 4.
    const bool bounded = activation == DELTARULE_GATE_BOUNDED;
    double a_log = bounded ? std::log(2) : 0;
    double dt_bias = bounded ? std::log(3) / 2 - 5 : -5;
    OneToken token;
    token.g[0] = 5;
    token.beta[0] = -std::log(3);
    token.args.g = OneToken::scalar(token.g);
    token.args.beta = OneToken::scalar(token.beta);
    token.args.a_log = View(&a_log, {1});
    token.args.dt_bias = View(&dt_bias, {1});
    token.args.gate_activation = activation;
    token.args.gate_lower_bound = bounded ? static_cast<float>(-std::log(2) * 4 / 3) : 0;
    token.args.beta_activation = DELTARULE_BETA_DOUBLE_SIGMOID;
    forward(token.args);
    EXPECT_NEAR(token.state[0], 8.5, 1e-6);
    EXPECT_NEAR(token.out[1], 23, 1e-6);
  }
}

class NarrowFloats : public testing::TestWithParam<deltarule_dtype> {};

TEST_P(NarrowFloats, RoundToNearestEven) {
  const int32_t dtype = GetParam();
  const auto decode = [&](int bits) {
    const auto narrow = static_cast<uint16_t>(bits);
    return load_double(&narrow, dtype, 0);
  };
  const auto encode = [&](double value) -> int {
    uint16_t bits = 0;
    store_double(&bits, dtype, 0, value);
    return bits;
  };
  const int infinity = dtype == DELTARULE_F16 ? 0x7C00 : 0x7F80;
  EXPECT_EQ(decode(1), dtype == DELTARULE_F16 ? 0x1p-24 : 0x1p-133);
  EXPECT_EQ(decode(infinity - 1), dtype == DELTARULE_F16 ? 65504 : 0x1.FEp127);
  EXPECT_EQ(decode(infinity), INFINITY);
  EXPECT_EQ(encode(1e300), infinity);
  EXPECT_TRUE(std::isnan(decode(encode(NAN))));
  for (int bits = 0; bits + 1 < infinity; ++bits) {
    const double midpoint = (decode(bits) + decode(bits + 1)) / 2;
    ASSERT_EQ(encode(-decode(bits)), bits | 0x8000);
    ASSERT_EQ(encode(midpoint), bits + bits % 2);
    ASSERT_EQ(encode(std::nextafter(midpoint, 0)), bits);
    ASSERT_EQ(encode(std::nextafter(midpoint, INFINITY)), bits + 1);
  }
}

INSTANTIATE_TEST_SUITE_P(Reference, NarrowFloats, testing::Values(DELTARULE_BF16, DELTARULE_F16));

}  // namespace
}  // namespace deltarule::test
