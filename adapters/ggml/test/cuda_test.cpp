// Compares ggml's CUDA back end, built with cuda/enable.cmake, with ggml's op on the CPU.
#include <gtest/gtest.h>

#include "cuda_switch.hpp"
#include "expectations.hpp"

namespace {

// ggml runs a graph directly, then captures it, and from then on replays it.
void expect_same_as_ggml(const Case& shape, bool reaches_us = true) {
  SCOPED_TRACE(testing::Message() << shape);
  const auto expected = results_of_ggml(shape);
  const ggml_backend_ptr gpu(ggml_backend_init_best());
  Graph graph(shape);
  graph.place_on(gpu.get());
  for (const bool replays : {false, false, true}) {
    const uint64_t earlier_ops = ggml_cuda_deltarule_op_count();
    graph.fill();
    ASSERT_EQ(ggml_backend_graph_compute(gpu.get(), graph.graph()), GGML_STATUS_SUCCESS);
    expect_results(graph, expected);
    EXPECT_EQ(ggml_cuda_deltarule_op_count() - earlier_ops, reaches_us && !replays ? 1U : 0U);
  }
  if (shape.cached) {
    float last = 0;
    const int64_t floats = shape.output_floats() + shape.sequences * shape.state_floats();
    ggml_backend_tensor_get(graph.node(), &last, (floats - 1) * sizeof last, sizeof last);
    EXPECT_TRUE(std::isnan(last)) << "the states should go straight to the cache";
  }
}

TEST(GgmlCuda, MatchesGgmlAtEveryLengthAndSnapshotCount) {
  for (const Case& shape : every_length_and_snapshot_count(/*cached=*/false)) {
    expect_same_as_ggml(shape);
  }
}

TEST(GgmlCuda, FusesTheCopyIntoTheCache) {
  for (const Case& shape : every_length_and_snapshot_count(/*cached=*/true)) {
    expect_same_as_ggml(shape);
  }
}

TEST(GgmlCuda, SharesOneSequenceOfQueriesAndKeys) { expect_same_as_ggml({.qk_sequences = 1}); }

TEST(GgmlCuda, LeavesTheRestToGgml) {
  for (const bool cached : {false, true}) {
    expect_same_as_ggml({.snapshots = 3, .sequences = 4, .qk_sequences = 2, .cached = cached},
                        false);
  }
}

TEST(GgmlCuda, TakesPromptsAndLeavesDecodesByDefault) {
  constexpr const char* kName = "GGML_CUDA_DELTARULE_MIN_TOKENS";
  unsetenv(kName);  // NOLINT(concurrency-mt-unsafe)
  expect_same_as_ggml({.tokens = 1}, false);
  expect_same_as_ggml({.tokens = 47}, false);
  expect_same_as_ggml({.tokens = 48});
  setenv(kName, "1", 1);  // NOLINT(concurrency-mt-unsafe)
}

TEST(GgmlCuda, CanBeTurnedOff) {
  use_deltarule(false);
  expect_same_as_ggml({}, false);
  use_deltarule(true);
}

}  // namespace
