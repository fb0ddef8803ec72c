// Runs one graph through ggml's scheduler, with and without the back end.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <vector>

#include "deltarule/deltarule.h"
#include "ggml-cpp.h"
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

struct Case {
  int64_t tokens = 21;
  int64_t snapshots = 1;
  int64_t sequences = 2;
  int64_t qk_sequences = 2;
  int64_t dim = 128;
  bool channel_decay = false;
};

constexpr int64_t kQkHeads = 2;
constexpr int64_t kHeads = 4;

class Graph {
 public:
  explicit Graph(const Case& shape) : context_(ggml_init({size_t{1} << 20, nullptr, true})) {
    const float unit = std::sqrt(3.0F / static_cast<float>(shape.dim));
    const auto rows = [&](int64_t channels, int64_t heads, int64_t sequences, float low,
                          float high) {
      return input({channels, heads, shape.tokens, sequences}, low, high);
    };
    // As in llama.cpp, q, k and v are slices of wider projections.
    const auto slice = [&](int64_t heads, int64_t sequences, float size) {
      ggml_tensor* wide = rows(shape.dim, heads + 1, sequences, -size, size);
      return ggml_view_4d(context_.get(), wide, shape.dim, heads, shape.tokens, sequences,
                          wide->nb[1], wide->nb[2], wide->nb[3], wide->nb[1]);
    };
    result_ = ggml_gated_delta_net(
        context_.get(), slice(kQkHeads, shape.qk_sequences, unit),
        slice(kQkHeads, shape.qk_sequences, unit), slice(kHeads, shape.sequences, 1),
        rows(shape.channel_decay ? shape.dim : 1, kHeads, shape.sequences, -0.2F, 0),
        rows(1, kHeads, shape.sequences, 0, 1),
        input({shape.dim, shape.dim, kHeads, shape.sequences}, -0.2F, 0.2F), shape.snapshots);
    ggml_set_output(result_);
    graph_ = ggml_new_graph(context_.get());
    ggml_build_forward_expand(graph_, result_);
  }

  // The result, NaN where nothing was written.
  std::vector<float> compute(std::vector<ggml_backend_t> backends) {
    const ggml_backend_sched_ptr scheduler(
        ggml_backend_sched_new(backends.data(), nullptr, static_cast<int>(backends.size()),
                               GGML_DEFAULT_GRAPH_SIZE, false, true));
    EXPECT_TRUE(ggml_backend_sched_alloc_graph(scheduler.get(), graph_));
    std::mt19937 random(1);  // NOLINT(cert-msc51-cpp): both runs need the same inputs
    for (auto& [tensor, values] : inputs_) {
      std::ranges::generate(floats(tensor), [&, &draw = values] { return draw(random); });
    }
    std::ranges::fill(floats(result_), NAN);
    EXPECT_EQ(ggml_backend_sched_graph_compute(scheduler.get(), graph_), GGML_STATUS_SUCCESS);
    return {floats(result_).begin(), floats(result_).end()};
  }

 private:
  static std::span<float> floats(ggml_tensor* tensor) {
    return {static_cast<float*>(tensor->data), static_cast<size_t>(ggml_nelements(tensor))};
  }

  ggml_tensor* input(const std::vector<int64_t>& sizes, float low, float high) {
    ggml_tensor* tensor = ggml_new_tensor(context_.get(), GGML_TYPE_F32, 4, sizes.data());
    ggml_set_input(tensor);
    inputs_.emplace_back(tensor, std::uniform_real_distribution<float>(low, high));
    return tensor;
  }

  ggml_context_ptr context_;
  std::vector<std::pair<ggml_tensor*, std::uniform_real_distribution<float>>> inputs_;
  ggml_tensor* result_ = nullptr;
  ggml_cgraph* graph_ = nullptr;
};

void expect_same_as_ggml(const Case& shape, bool reaches_us = true) {
  SCOPED_TRACE(testing::Message() << shape.tokens << " tokens, " << shape.snapshots
                                  << " snapshots");
  ASSERT_NE(loaded_backend(), nullptr);
  const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  const ggml_backend_ptr ours(ggml_backend_init_by_name("deltarule", nullptr));
  const std::vector<float> expected = Graph(shape).compute({cpu.get()});
  const uint64_t earlier_ops = computed_ops();
  const std::vector<float> result = Graph(shape).compute({ours.get(), cpu.get()});
  EXPECT_EQ(computed_ops() - earlier_ops, reaches_us ? 1U : 0U);

  size_t begin = 0;
  size_t count = shape.sequences * shape.tokens * kHeads * shape.dim;
  for (int64_t part = 0; part <= std::min(shape.snapshots, shape.tokens); ++part) {
    EXPECT_LT(relative_error(std::span(result).subspan(begin, count),
                             std::span(expected).subspan(begin, count)),
              1e-5)
        << "part " << part << " (the output, then each snapshot)";
    begin += count;
    count = shape.sequences * kHeads * shape.dim * shape.dim;
  }
  EXPECT_TRUE(std::ranges::all_of(std::span(result).subspan(begin), [](float value) {
    return std::isnan(value);
  })) << "snapshots from before the first token belong to the caller";
}

TEST(GgmlBackend, MatchesGgmlAtEveryLengthAndSnapshotCount) {
  for (const bool channel_decay : {false, true}) {
    for (const int64_t tokens : {1, 2, 4, 8, 16, 21, 130}) {
      for (const int64_t snapshots : {1, 4, 11}) {
        expect_same_as_ggml(
            {.tokens = tokens, .snapshots = snapshots, .channel_decay = channel_decay});
      }
    }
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
