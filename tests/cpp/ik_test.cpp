#include <algorithm>

#include "deltarule/drop_ins.h"
#include "drop_in_oracle.hpp"

namespace deltarule::test {
namespace {

struct IkCase {
  int64_t dim = 128;
  int64_t tokens = 1;
  int64_t heads = 4;
  int64_t gqa_ratio = 2;
  int repeat_type = 0;
  int64_t seqs = 2;
  int save_all_states = 0;
  // v is a slice of a fused projection.
  int64_t vnb2 = dim;
  int64_t vnb1 = (heads + 3) * dim;
  int64_t vnb3 = tokens * vnb1;

  int64_t out_size = seqs * tokens * heads * dim;
  int64_t state_size = seqs * heads * dim * dim;
  Floats q = unit_rows(1, out_size / gqa_ratio, dim);
  Floats k = unit_rows(2, out_size / gqa_ratio, dim);
  Floats v = uniform(3, (seqs * vnb3), -1, 1);
  Floats g = uniform(4, (seqs * tokens * heads), -0.1F, 0);
  Floats beta = uniform(5, (seqs * tokens * heads), -3, 3);
  Floats state = uniform(6, state_size, -1, 1);
};

int64_t dst_size(const IkCase& c) {
  return c.out_size + (c.save_all_states != 0 ? c.tokens : 1) * c.state_size;
}

Head gather(const IkCase& c, int64_t seq, int64_t head) {
  const int64_t qk_heads = c.heads / c.gqa_ratio;
  const int64_t qk_head = c.repeat_type == 0 ? head / c.gqa_ratio : head % qk_heads;
  Head dense(c.dim, c.dim);
  append(dense.q, c.q, (seq * qk_heads + qk_head) * c.tokens * c.dim, c.tokens * c.dim);
  append(dense.k, c.k, (seq * qk_heads + qk_head) * c.tokens * c.dim, c.tokens * c.dim);
  append(dense.state, c.state, (seq * c.heads + head) * c.dim * c.dim, c.dim * c.dim);
  for (int64_t token = 0; token < c.tokens; ++token) {
    const int64_t gate = (seq * c.tokens + token) * c.heads + head;
    append(dense.v, c.v, seq * c.vnb3 + head * c.vnb2 + token * c.vnb1, c.dim);
    repeat(dense.g, std::min(c.g[gate], 50.0F), c.dim);
    repeat(dense.erase, 1 / (1 + std::exp(-c.beta[gate])), c.dim);
  }
  dense.write = dense.erase;
  return dense;
}

Floats expected_dst(const IkCase& c) {
  Floats dst = poison(dst_size(c));
  const int64_t matrix = c.dim * c.dim;
  for (int64_t seq = 0; seq < c.seqs; ++seq) {
    for (int64_t head = 0; head < c.heads; ++head) {
      Head dense = gather(c, seq, head);
      dense.run(1 / std::sqrt(c.dim), 1e6F, c.save_all_states != 0);
      float* states = dst.data() + c.out_size + (seq * c.heads + head) * matrix;
      for (int64_t token = 0; token < c.tokens; ++token) {
        std::copy_n(&dense.out[token * c.dim], c.dim,
                    &dst[((seq * c.tokens + token) * c.heads + head) * c.dim]);
        if (c.save_all_states != 0) {
          std::copy_n(&dense.token_states[token * matrix], matrix, states + token * c.state_size);
        }
      }
      if (c.save_all_states == 0) {
        std::ranges::copy(dense.state, states);
      }
    }
  }
  return dst;
}

class Ik : public testing::TestWithParam<deltarule_device> {
 protected:
  void SetUp() override { SKIP_WITHOUT(GetParam()); }

  static deltarule_status run(const IkCase& c, const Buffer<float>& dst) {
    const deltarule_device device = GetParam();
    const Buffer q(device, c.q), k(device, c.k), v(device, c.v), g(device, c.g);
    const Buffer beta(device, c.beta), state(device, c.state);
    const auto call = [&](auto function, auto... place) {
      return function(q.data(), k.data(), v.data(), g.data(), beta.data(), state.data(), dst.data(),
                      c.dim, c.tokens, c.heads, c.gqa_ratio, c.repeat_type, c.seqs,
                      c.save_all_states, c.vnb1, c.vnb2, c.vnb3, place...);
    };
    return device == DELTARULE_CPU ? call(deltarule_ik_delta_net_f32_cpu, nullptr)
                                   : call(deltarule_ik_delta_net_f32, 0, 900, nullptr);
  }

  static void expect_right(const IkCase& c, double bound = kOrdinaryBound) {
    SCOPED_TRACE(testing::Message() << c.tokens << " tokens of " << c.dim);
    const Buffer dst(GetParam(), poison(dst_size(c)));
    ASSERT_EQ(run(c, dst), DELTARULE_OK) << deltarule_last_error();
    expect_dst_near(dst.read(), expected_dst(c), c.out_size, bound);
  }
};

TEST_P(Ik, DecodeAndPrefill) {
  for (const int64_t tokens : {0, 1, 5, 65, 200}) {
    expect_right({.dim = 128, .tokens = tokens});
    expect_right({.dim = 64, .tokens = tokens, .heads = 6, .repeat_type = 1});
  }
}

TEST_P(Ik, HeadMajorValues) {
  expect_right({.tokens = 70, .vnb2 = 70 * 128, .vnb1 = 128, .vnb3 = 4 * 70 * 128});
}

TEST_P(Ik, SavesAllStates) {
  expect_right({.tokens = 4, .repeat_type = 1, .save_all_states = 1});
  expect_right({.dim = 64, .tokens = 70, .save_all_states = 1});
}

TEST_P(Ik, ClampsTheState) {
  for (const int64_t tokens : {3, 200}) {
    IkCase from_the_start{.tokens = tokens};
    from_the_start.state = uniform(7, from_the_start.state_size, -5e6F, 5e6F);
    expect_right(from_the_start, kHardCaseBound);

    // The state passes the limit within a chunk, and has decayed again by the chunk's end.
    IkCase briefly{.tokens = tokens};
    const int64_t token = tokens / 2;
    std::fill_n(&briefly.v[token * briefly.vnb1], briefly.dim, 1e9F);
    briefly.g[(token + 1) * briefly.heads] = -12;
    expect_right(briefly, kHardCaseBound);
  }
}

TEST_P(Ik, CapsTheGate) {
  for (const int64_t tokens : {3, 200}) {
    IkCase c{.tokens = tokens};
    c.state = uniform(7, c.state_size, -1e-21F, 1e-21F);
    c.g[0] = 1000;
    expect_right(c, kHardCaseBound);
  }
}

TEST_P(Ik, RefusesBadSizes) {
  IkCase c;
  const Buffer dst(GetParam(), poison(dst_size(c)));
  c.gqa_ratio = 0;
  EXPECT_EQ(run(c, dst), DELTARULE_INVALID_VALUE);
  EXPECT_STREQ(deltarule_last_error(), "gqa_ratio: expected a divisor of n_heads=4, got 0");
  c.gqa_ratio = 1;
  c.tokens = INT64_MAX;
  EXPECT_EQ(run(c, dst), DELTARULE_INVALID_VALUE);
  EXPECT_TRUE(same_bits(dst.read(), poison(dst_size(c))));
}

INSTANTIATE_TEST_SUITE_P(, Ik, testing::Values(DELTARULE_CPU, DELTARULE_CUDA), device_name);

}  // namespace
}  // namespace deltarule::test
