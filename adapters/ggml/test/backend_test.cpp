// Runs one graph through ggml's scheduler, with and without the back end.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <array>

#include "../operation.hpp"
#include "deltarule/deltarule.hpp"
#include "expectations.hpp"
#include "loaded_backend.hpp"

namespace {
const char* pretended_version = nullptr;
}  // namespace

// Takes the place of ggml's own, for the back end too.
DELTARULE_API const char* ggml_version() {
  return pretended_version != nullptr
             ? pretended_version
             : reinterpret_cast<const char* (*)()>(dlsym(RTLD_NEXT, "ggml_version"))();
}

namespace {

void expect_same_as_ggml(const Case& shape, bool reaches_us = true) {
  SCOPED_TRACE(testing::Message() << shape);
  ASSERT_NE(loaded_backend(), nullptr);
  const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  const ggml_backend_ptr ours(ggml_backend_init_by_name("deltarule", nullptr));
  std::array backends{ours.get(), cpu.get()};
  Graph graph(shape);
  const ggml_backend_sched_ptr scheduler(ggml_backend_sched_new(
      backends.data(), nullptr, backends.size(), GGML_DEFAULT_GRAPH_SIZE, false, true));
  ASSERT_TRUE(ggml_backend_sched_alloc_graph(scheduler.get(), graph.graph()));
  graph.fill();
  const uint64_t earlier_ops = computed_ops();
  ASSERT_EQ(ggml_backend_sched_graph_compute(scheduler.get(), graph.graph()), GGML_STATUS_SUCCESS);
  EXPECT_EQ(computed_ops() - earlier_ops, reaches_us ? 1U : 0U);
  expect_results(graph, results_of_ggml(shape));
}

TEST(GgmlBackend, MatchesGgmlAtEveryLengthAndSnapshotCount) {
  for (const Case& shape : every_length_and_snapshot_count(/*cached=*/false)) {
    expect_same_as_ggml(shape);
  }
}

// As ggml's CUDA back end asks, when it fuses the copy.
TEST(GgmlOperation, WritesStraightIntoACache) {
  const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  for (const Case& shape : every_length_and_snapshot_count(/*cached=*/true)) {
    SCOPED_TRACE(testing::Message() << shape);
    Graph graph(shape);
    graph.place_on(cpu.get());
    const deltarule::ggml::Operation operation(
        *graph.node(), {static_cast<float*>(graph.cache()->data) + shape.state_floats(),
                        static_cast<int64_t>(graph.cache()->nb[2] / sizeof(float))});
    ASSERT_TRUE(operation.plan(deltarule::cpu_context())) << deltarule_last_error();
    ASSERT_EQ(operation.run(deltarule::cpu_context()), DELTARULE_OK);
    expect_results(graph, results_of_ggml(shape));
  }
}

TEST(GgmlBackend, TakesOtherHeadSizes) {
  for (const int64_t dim : {1, 20, 64, 256}) {
    expect_same_as_ggml({.dim = dim});
  }
}

TEST(GgmlBackend, SharesOneSequenceOfQueriesAndKeys) { expect_same_as_ggml({.qk_sequences = 1}); }

TEST(GgmlBackend, RefusesAnotherVersionOfGgml) {
  pretended_version = "99.0.0";
  testing::internal::CaptureStderr();
  EXPECT_EQ(ggml_backend_load(BACKEND_PATH), nullptr);
  EXPECT_NE(testing::internal::GetCapturedStderr().find("ggml 99.0.0: rebuild it"),
            std::string::npos);
  pretended_version = nullptr;
}

TEST(GgmlBackend, LeavesTheRestToGgml) {
  expect_same_as_ggml({.tokens = 2, .dim = 528}, false);
  expect_same_as_ggml({.sequences = 4, .qk_sequences = 2}, false);
}

}  // namespace
