#include "../makepad_case.hpp"
#include "deltarule/makepad.h"
#include "stream.hpp"

namespace deltarule::test {
namespace {

TEST(MakepadSymbol, PrefillReplaysFromAGraph) {
  SKIP_WITHOUT(DELTARULE_CUDA);
  const MakepadCase c{.tokens = 300};
  const MakepadCall gpu{DELTARULE_CUDA, c};
  const Stream stream = new_stream();
  const auto symbol = [&](auto... shared) {
    return makepad_cuda_gated_delta_net_f32(shared..., stream.get());
  };
  const Graph graph =
      capture(stream, [&] { EXPECT_EQ(gpu.run(symbol), cudaSuccess) << deltarule_last_error(); });
  for (int replay = 0; replay < 2; ++replay) {
    gpu.dst.write(poison(c.out_size + std::ssize(c.state)));
    ASSERT_EQ(cudaGraphLaunch(graph.get(), stream.get()), cudaSuccess);
    expect_dst_near(gpu.dst.read(), expected_dst(c), c.out_size);
  }
}

TEST(MakepadSymbol, EmptyCallsSucceedAndBadOnesSayWhy) {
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
