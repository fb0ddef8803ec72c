#include "deltarule/makepad.h"

#include <algorithm>

#include "../drop_in_oracle.hpp"
#include "stream.hpp"

namespace deltarule::test {
namespace {

struct MakepadCase {
  int64_t sv = 128;
  int64_t tokens = 1;
  int64_t seqs = 2;
  int64_t rq3 = 1;
  int64_t kda = 0;
  int64_t h = 4;
  int64_t neqk1 = 2;
  // Each tensor's rows are padded, as slices of a projection are.
  int64_t sq1 = sv, sq2 = (neqk1 + 1) * sq1, sq3 = tokens * sq2;
  int64_t sv1 = sv, sv2 = (h + 2) * sv1, sv3 = tokens * sv2;
  int64_t sb1 = 1, sb2 = h + 1, sb3 = tokens * sb2;

  int64_t out_size = seqs * tokens * h * sv;
  Floats q = unit_rows(1, ((seqs - 1) / rq3 + 1) * sq3, sv);
  Floats k = unit_rows(2, ((seqs - 1) / rq3 + 1) * sq3, sv);
  Floats v = uniform(3, (seqs * sv3), -1, 1);
  Floats g = uniform(4, (seqs * sb3) * (kda != 0 ? sv : 1), -0.2F, 0);
  Floats beta = uniform(5, (seqs * sb3), 0, 1);
  Floats state = uniform(6, (seqs * h * sv * sv), -1, 1);
};

Floats transposed(const float* matrix, int64_t dim) {
  Floats result(dim * dim);
  for (int64_t index = 0; index < dim * dim; ++index) {
    result[index] = matrix[index % dim * dim + index / dim];
  }
  return result;
}

Head gather(const MakepadCase& c, int64_t seq, int64_t head) {
  Head dense(c.sv, c.sv);
  dense.state = transposed(&c.state[(seq * c.h + head) * c.sv * c.sv], c.sv);
  for (int64_t token = 0; token < c.tokens; ++token) {
    const int64_t key = seq / c.rq3 * c.sq3 + token * c.sq2 + head / (c.h / c.neqk1) * c.sq1;
    const int64_t gate = seq * c.sb3 + token * c.sb2 + head * c.sb1;
    append(dense.q, c.q, key, c.sv);
    append(dense.k, c.k, key, c.sv);
    append(dense.v, c.v, seq * c.sv3 + token * c.sv2 + head * c.sv1, c.sv);
    repeat(dense.erase, c.beta[gate], c.sv);
    if (c.kda != 0) {
      append(dense.g, c.g, gate * c.sv, c.sv);
    } else {
      repeat(dense.g, c.g[gate], c.sv);
    }
  }
  dense.write = dense.erase;
  return dense;
}

Floats expected_dst(const MakepadCase& c) {
  Floats dst(c.out_size);
  for (int64_t seq = 0; seq < c.seqs; ++seq) {
    for (int64_t head = 0; head < c.h; ++head) {
      Head dense = gather(c, seq, head);
      dense.run(1 / std::sqrt(c.sv));
      for (int64_t token = 0; token < c.tokens; ++token) {
        std::copy_n(&dense.out[token * c.sv], c.sv,
                    &dst[((seq * c.tokens + token) * c.h + head) * c.sv]);
      }
      append(dst, transposed(dense.state.data(), c.sv), 0, c.sv * c.sv);
    }
  }
  return dst;
}

struct OnGpu {
  const MakepadCase& c;
  Buffer<float> q{DELTARULE_CUDA, c.q}, k{DELTARULE_CUDA, c.k}, v{DELTARULE_CUDA, c.v};
  Buffer<float> g{DELTARULE_CUDA, c.g}, beta{DELTARULE_CUDA, c.beta};
  Buffer<float> state{DELTARULE_CUDA, c.state};
  Buffer<float> dst{DELTARULE_CUDA, poison(c.out_size + std::ssize(c.state))};

  cudaError_t run(cudaStream_t stream = nullptr) const {
    return makepad_cuda_gated_delta_net_f32(q.data(), k.data(), v.data(), g.data(), beta.data(),
                                            state.data(), dst.data(), c.sv, c.h, c.tokens, c.seqs,
                                            c.sq1, c.sq2, c.sq3, c.sv1, c.sv2, c.sv3, c.sb1, c.sb2,
                                            c.sb3, c.neqk1, c.rq3, c.kda, stream);
  }
};

void expect_right(const MakepadCase& c) {
  SCOPED_TRACE(testing::Message() << c.tokens << " tokens of " << c.sv << ", kda " << c.kda);
  const OnGpu gpu{c};
  ASSERT_EQ(gpu.run(), cudaSuccess) << deltarule_last_error();
  expect_dst_near(gpu.dst.read(), expected_dst(c), c.out_size);
}

TEST(MakepadGpu, DecodeAndPrefill) {
  SKIP_WITHOUT(DELTARULE_CUDA);
  for (const int64_t kda : {0, 1}) {
    for (const int64_t tokens : {0, 1, 5, 150}) {
      expect_right({.sv = 128, .tokens = tokens, .kda = kda});
      expect_right({.sv = 21, .tokens = tokens, .kda = kda});
    }
  }
}

TEST(MakepadGpu, SequencesShareKeys) {
  SKIP_WITHOUT(DELTARULE_CUDA);
  for (const int64_t rq3 : {2, 3, 5, 9}) {
    expect_right({.sv = 64, .tokens = 2, .seqs = 5, .rq3 = rq3});
    expect_right({.sv = 64, .tokens = 70, .seqs = 5, .rq3 = rq3, .kda = 1});
  }
}

TEST(MakepadGpu, PrefillReplaysFromAGraph) {
  SKIP_WITHOUT(DELTARULE_CUDA);
  const MakepadCase c{.tokens = 300};
  const OnGpu gpu{c};
  const Stream stream = new_stream();
  const Graph graph = capture(
      stream, [&] { EXPECT_EQ(gpu.run(stream.get()), cudaSuccess) << deltarule_last_error(); });
  for (int replay = 0; replay < 2; ++replay) {
    gpu.dst.write(poison(c.out_size + std::ssize(c.state)));
    ASSERT_EQ(cudaGraphLaunch(graph.get(), stream.get()), cudaSuccess);
    expect_dst_near(gpu.dst.read(), expected_dst(c), c.out_size);
  }
}

TEST(Makepad, EmptyCallsSucceedAndBadOnesSayWhy) {
  const auto call = [](uint32_t sv, uint32_t rq3) {
    return makepad_cuda_gated_delta_net_f32(nullptr, nullptr, nullptr, nullptr, nullptr, nullptr,
                                            nullptr, sv, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, rq3,
                                            0, nullptr);
  };
  EXPECT_EQ(call(0, 1), cudaSuccess);
  EXPECT_EQ(call(64, 0), cudaErrorInvalidValue);
  EXPECT_STREQ(deltarule_last_error(), "rq3: expected 1 or more, got 0");
  EXPECT_EQ(call(513, 1), cudaErrorInvalidValue);
  EXPECT_STREQ(deltarule_last_error(), "q: expected K from 1 to 512, got 513");
}

}  // namespace
}  // namespace deltarule::test
