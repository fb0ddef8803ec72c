// What the tests of the op expect on either device.
#pragma once

#include <gtest/gtest.h>

#include <ostream>

#include "op_graph.hpp"
#include "relative_error.hpp"

inline std::ostream& operator<<(std::ostream& stream, const Case& shape) {
  return stream << (shape.channel_decay ? "KDA, " : "GDN, ") << shape.tokens << " tokens, "
                << shape.snapshots << (shape.cached ? " cached" : "") << " snapshots";
}

inline std::vector<Case> every_length_and_snapshot_count(bool cached) {
  std::vector<Case> cases;
  for (const bool channel_decay : {false, true}) {
    for (const int64_t tokens : {1, 2, 4, 5, 8, 16, 21, 130}) {
      for (const int64_t snapshots : {1, 2, 4, 11}) {
        cases.push_back({.tokens = tokens,
                         .snapshots = snapshots,
                         .channel_decay = channel_decay,
                         .cached = cached});
      }
    }
  }
  return cases;
}

inline std::vector<std::vector<float>> results_of_ggml(const Case& shape) {
  const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
  Graph graph(shape);
  graph.place_on(cpu.get());
  EXPECT_EQ(ggml_backend_graph_compute(cpu.get(), graph.graph()), GGML_STATUS_SUCCESS);
  return graph.results();
}

// A state that ggml leaves alone belongs to the caller.
inline void expect_results(const Graph& graph, const std::vector<std::vector<float>>& expected) {
  const auto is_nan = [](float value) { return std::isnan(value); };
  const auto results = graph.results();
  ASSERT_FALSE(is_nan(expected[0][0]));
  for (size_t part = 0; part < expected.size(); ++part) {
    SCOPED_TRACE(testing::Message() << "part " << part << " (the output, then each state)");
    if (is_nan(expected[part][0])) {
      ASSERT_TRUE(std::ranges::all_of(results[part], is_nan));
    } else {
      ASSERT_LT(relative_error(results[part], expected[part]), 1e-5);
    }
  }
}
