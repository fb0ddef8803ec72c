#include <algorithm>
#include <thread>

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
  bool kda = false;
  // v is a slice of a fused projection.
  int64_t vnb2 = dim;
  int64_t vnb1 = (heads + 3) * dim;
  int64_t vnb3 = tokens * vnb1;
  // Only KDA's gates have strides of their own: here g's rows are padded, and beta is head-major.
  int64_t gnb2 = kda ? dim : 1, gnb0 = kda ? (heads + 1) * dim : heads, gnb3 = tokens * gnb0;
  int64_t bnb1 = kda ? 1 : heads, bnb2 = kda ? tokens : 1, bnb3 = tokens * heads;

  int64_t out_size = seqs * tokens * heads * dim;
  int64_t state_size = seqs * heads * dim * dim;
  Floats q = unit_rows(1, out_size / gqa_ratio, dim);
  Floats k = unit_rows(2, out_size / gqa_ratio, dim);
  Floats v = uniform(3, (seqs * vnb3), -1, 1);
  Floats g = uniform(4, (seqs * gnb3), -0.1F, 0);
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
    const float* g = &c.g[seq * c.gnb3 + head * c.gnb2 + token * c.gnb0];
    const float beta = c.beta[seq * c.bnb3 + head * c.bnb2 + token * c.bnb1];
    append(dense.v, c.v, seq * c.vnb3 + head * c.vnb2 + token * c.vnb1, c.dim);
    for (int64_t channel = 0; channel < c.dim; ++channel) {
      dense.g.push_back(std::min(g[c.kda ? channel : 0], 50.0F));
    }
    repeat(dense.erase, 1 / (1 + std::exp(-beta)), c.dim);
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

// The launchers that take `state_out` and `saved_states`. Here `save_all_states` asks for the
// latter.
struct SplitCall {
  deltarule_device device;
  const IkCase& c;
  Buffer<float> q{device, c.q}, k{device, c.k}, v{device, c.v}, g{device, c.g};
  Buffer<float> beta{device, c.beta}, state_in{device, c.state};
  Buffer<float> out{device, poison(c.out_size)}, separate{device, poison(c.state_size)};
  // One more than the call may write.
  Buffer<float> saved{device, poison(c.tokens* c.state_size)};
  float* state_out = separate.data();
  float* saved_states = c.save_all_states != 0 ? saved.data() : nullptr;
  size_t gnb1 = 1;

  // The CPU's share `ith` of `nth`, or all of it on a GPU.
  [[nodiscard]] deltarule_status run(int ith = 0, int nth = 1) const {
    if (device == DELTARULE_CUDA) {
      const auto call = [&](auto function, auto... rest) {
        return function(q.data(), k.data(), v.data(), g.data(), beta.data(), state_in.data(),
                        out.data(), state_out, saved_states, c.dim, c.tokens, c.heads, c.gqa_ratio,
                        c.repeat_type, c.seqs, c.vnb1, c.vnb2, c.vnb3, rest...);
      };
      return c.kda ? call(deltarule_ik_kda_f32, c.gnb0, gnb1, c.gnb2, c.gnb3, c.bnb1, c.bnb2,
                          c.bnb3, nullptr)
                   : call(deltarule_ik_gdn_f32, 0, 900, nullptr);
    }
    const auto call = [&](auto function, auto... strides) {
      return function(c.dim, c.heads, c.gqa_ratio, c.repeat_type, c.tokens, c.seqs, strides...,
                      q.data(), k.data(), v.data(), g.data(), beta.data(), state_in.data(),
                      out.data(), state_out, saved_states, c.state_size, ith, nth);
    };
    constexpr size_t kBytes = sizeof(float);
    const size_t gnb[] = {kBytes * c.gnb0, kBytes * gnb1, kBytes * c.gnb2, kBytes * c.gnb3};
    const size_t bnb[] = {kBytes, kBytes * c.bnb1, kBytes * c.bnb2, kBytes * c.bnb3};
    return c.kda ? call(deltarule_ik_kda_f32_cpu, kBytes * c.vnb1, kBytes * c.vnb2, kBytes * c.vnb3,
                        gnb, bnb)
                 : call(deltarule_ik_gdn_f32_cpu, c.vnb1, c.vnb2, c.vnb3);
  }
};

class IkSplit : public Ik {
 protected:
  static void expect_right(const IkCase& c, bool in_place, int threads = 1,
                           double bound = kOrdinaryBound) {
    SCOPED_TRACE(testing::Message() << c.tokens << " tokens, kda " << c.kda << ", repeat_type "
                                    << c.repeat_type << ", " << threads << " threads");
    SplitCall call{GetParam(), c};
    const Buffer<float>& state_out = in_place ? call.state_in : call.separate;
    call.state_out = state_out.data();
    std::vector<std::jthread> team;
    team.reserve(threads);
    for (int ith = 0; ith < (GetParam() == DELTARULE_CPU ? threads : 1); ++ith) {
      team.emplace_back(
          [&, ith] { EXPECT_EQ(call.run(ith, threads), DELTARULE_OK) << deltarule_last_error(); });
    }
    team.clear();

    const Floats saved = call.saved.read();
    const int64_t written = c.save_all_states != 0 ? (c.tokens - 1) * c.state_size : 0;
    Floats dst = call.out.read();
    append(dst, saved, 0, written);
    append(dst, state_out.read(), 0, c.state_size);
    expect_dst_near(dst, expected_dst(c), c.out_size, bound);
    EXPECT_TRUE(std::all_of(saved.begin() + written, saved.end(),
                            [](float value) { return std::isnan(value); }));
    EXPECT_TRUE(in_place || same_bits(call.state_in.read(), c.state));
  }
};

TEST_P(IkSplit, DecodeAndPrefill) {
  for (const bool kda : {false, true}) {
    for (const int64_t tokens : {0, 1, 5, 130}) {
      expect_right({.dim = 128, .tokens = tokens, .seqs = 1, .kda = kda}, true);
      expect_right({.dim = 64, .tokens = tokens, .heads = 6, .repeat_type = 1, .kda = kda}, false);
    }
  }
}

TEST_P(IkSplit, SavesEveryStateButTheLast) {
  for (const bool kda : {false, true}) {
    for (const int64_t tokens : {1, 2, 5, 20}) {
      expect_right({.dim = 128, .tokens = tokens, .save_all_states = 1, .kda = kda}, true);
      expect_right({.dim = 64, .tokens = tokens, .save_all_states = 1, .kda = kda}, false);
    }
  }
}

TEST_P(IkSplit, ThreadsShareTheHeads) {
  for (const int repeat_type : {0, 1}) {
    for (const int threads : {2, 3, 5, 7, 30}) {
      for (const int64_t ratio : {1, 3, 4}) {
        expect_right({8, 3, 12, ratio, repeat_type, 2, 1, ratio == 3}, true, threads);
      }
    }
  }
}

TEST_P(IkSplit, KdaCapsTheGateAndClampsTheState) {
  for (const int64_t tokens : {3, 130}) {
    IkCase capped{.dim = 64, .tokens = tokens, .kda = true};
    capped.state = uniform(7, capped.state_size, -1e-21F, 1e-21F);
    capped.g[5] = 1000;
    expect_right(capped, true, 1, kHardCaseBound);

    IkCase clamped{.dim = 64, .tokens = tokens, .kda = true};
    std::fill_n(&clamped.v[tokens / 2 * clamped.vnb1], clamped.dim, 1e9F);
    expect_right(clamped, true, 1, kHardCaseBound);
  }
}

TEST_P(IkSplit, ARefusedCallWritesNothing) {
  const IkCase c{.dim = 64, .tokens = 2, .save_all_states = 1, .kda = true};
  const auto refusal = [&](void (*spoil)(SplitCall&), int ith = 0) {
    SplitCall call{GetParam(), c};
    spoil(call);
    EXPECT_EQ(call.run(ith), DELTARULE_INVALID_VALUE);
    EXPECT_TRUE(same_bits(call.out.read(), poison(c.out_size)));
    EXPECT_TRUE(same_bits(call.saved.read(), poison(2 * c.state_size)));
    return std::string(deltarule_last_error());
  };
  EXPECT_EQ(refusal([](SplitCall& call) { call.state_out = nullptr; }),
            "final_state: expected a pointer to its elements, got null");
  EXPECT_TRUE(
      refusal([](SplitCall& call) { call.state_out = call.saved_states; }).ends_with("an overlap"));
  EXPECT_TRUE(refusal([](SplitCall& call) {
                call.gnb1 = 2;
              }).starts_with("g: expected a contiguous last axis"));
  if (GetParam() == DELTARULE_CPU) {
    EXPECT_EQ(refusal([](SplitCall&) {}, 1), "ith: expected an index below nth=1, got 1");
  }
}

INSTANTIATE_TEST_SUITE_P(, IkSplit, testing::Values(DELTARULE_CPU, DELTARULE_CUDA), device_name);

}  // namespace
}  // namespace deltarule::test
