#include "deltarule/drop_ins.h"
#include "makepad_case.hpp"

namespace deltarule::test {
namespace {

class Makepad : public testing::TestWithParam<deltarule_device> {
 protected:
  void SetUp() override { SKIP_WITHOUT(GetParam()); }

  static deltarule_status run(const MakepadCall& call) {
    const deltarule_context context = context_for(GetParam());
    return call.run(
        [&](auto... shared) { return deltarule_makepad_gated_delta_net_f32(&context, shared...); });
  }

  static void expect_right(const MakepadCase& c) {
    SCOPED_TRACE(testing::Message() << c.tokens << " tokens of " << c.sv << ", kda " << c.kda);
    const MakepadCall call{GetParam(), c};
    ASSERT_EQ(run(call), DELTARULE_OK) << deltarule_last_error();
    expect_dst_near(call.dst.read(), expected_dst(c), c.out_size);
  }
};

TEST_P(Makepad, DecodeAndPrefill) {
  for (const int64_t kda : {0, 1}) {
    for (const int64_t tokens : {0, 1, 5, 150}) {
      expect_right({.sv = 128, .tokens = tokens, .kda = kda});
      expect_right({.sv = 21, .tokens = tokens, .kda = kda});
    }
  }
}

TEST_P(Makepad, SequencesShareKeys) {
  for (const int64_t rq3 : {2, 3, 5, 9}) {
    expect_right({.sv = 64, .tokens = 2, .seqs = 5, .rq3 = rq3});
    expect_right({.sv = 64, .tokens = 70, .seqs = 5, .rq3 = rq3, .kda = 1});
  }
}

TEST_P(Makepad, RefusesHeadsThatDoNotGroup) {
  const MakepadCase c{.neqk1 = 3};
  const MakepadCall call{GetParam(), c};
  const Floats untouched = call.dst.read();
  EXPECT_EQ(run(call), DELTARULE_INVALID_VALUE);
  EXPECT_STREQ(deltarule_last_error(), "neqk1: expected a divisor of h=4, got 3");
  EXPECT_TRUE(same_bits(call.dst.read(), untouched));
}

INSTANTIATE_TEST_SUITE_P(, Makepad, testing::Values(DELTARULE_CPU, DELTARULE_CUDA), device_name);

}  // namespace
}  // namespace deltarule::test
