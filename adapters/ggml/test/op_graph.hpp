// A graph of one GATED_DELTA_NET on random inputs, for any back end.
#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "ggml-cpp.h"

struct Case {
  int64_t tokens = 21;
  int64_t snapshots = 1;
  int64_t sequences = 2;
  int64_t qk_sequences = sequences;
  int64_t dim = 128;
  int64_t qk_heads = 2;
  int64_t heads = 4;
  bool channel_decay = false;
  bool cached = false;  // copy the snapshots into a cache, as llama.cpp does

  [[nodiscard]] int64_t kept() const { return std::min(snapshots, tokens); }
  [[nodiscard]] int64_t output_floats() const { return sequences * tokens * heads * dim; }
  [[nodiscard]] int64_t state_floats() const { return heads * dim * dim; }
};

class Graph {
 public:
  explicit Graph(const Case& shape)
      : shape_(shape), context_(ggml_init({size_t{1} << 20, nullptr, true})) {
    const float unit = std::sqrt(3.0F / static_cast<float>(shape.dim));
    const auto rows = [&](int64_t channels, int64_t heads, int64_t sequences, float low,
                          float high) {
      return input({channels, heads, shape.tokens, sequences}, low, high);
    };
    // As in llama.cpp, q, k and v are slices of wider projections.
    const auto slice = [&](int64_t heads, int64_t sequences, float size) {
      ggml_tensor* wide = rows(shape.dim, heads + 1, sequences, -size, size);
      return ggml_view_4d(context(), wide, shape.dim, heads, shape.tokens, sequences, wide->nb[1],
                          wide->nb[2], wide->nb[3], wide->nb[1]);
    };
    node_ = ggml_gated_delta_net(
        context(), slice(shape.qk_heads, shape.qk_sequences, unit),
        slice(shape.qk_heads, shape.qk_sequences, unit), slice(shape.heads, shape.sequences, 1),
        rows(shape.channel_decay ? shape.dim : 1, shape.heads, shape.sequences, -0.2F, 0),
        rows(1, shape.heads, shape.sequences, 0, 1),
        input({shape.dim, shape.dim, shape.heads, shape.sequences}, -0.2F, 0.2F), shape.snapshots);
    ggml_tensor* last = shape.cached ? copy_to_cache() : node_;
    if (!shape.cached) {
      ggml_set_output(node_);
    }
    graph_ = ggml_new_graph(context());
    ggml_build_forward_expand(graph_, last);
  }

  [[nodiscard]] ggml_context* context() const { return context_.get(); }
  [[nodiscard]] ggml_cgraph* graph() const { return graph_; }
  [[nodiscard]] ggml_tensor* node() const { return node_; }
  [[nodiscard]] ggml_tensor* cache() const { return cache_; }

  // Gives every tensor memory of its own on that back end, and fills them.
  void place_on(ggml_backend_t backend) {
    memory_.reset(ggml_backend_alloc_ctx_tensors(context(), backend));
    fill();
  }

  // The same inputs every time, and NaN in the results.
  void fill() {
    std::mt19937 random(1);  // NOLINT(cert-msc51-cpp)
    for (auto& [tensor, values] : inputs_) {
      write(tensor, [&, &draw = values] { return draw(random); });
    }
    write(node_, [] { return NAN; });
    if (shape_.cached) {
      write(cache_, [] { return NAN; });
    }
  }

  // The output, then every state of the node or of the cache.
  [[nodiscard]] std::vector<std::vector<float>> results() const {
    std::vector<std::vector<float>> parts{read(node_, 0, shape_.output_floats())};
    const ggml_tensor* states = shape_.cached ? cache_ : node_;
    for (int64_t first = shape_.cached ? 0 : shape_.output_floats(); first < ggml_nelements(states);
         first += shape_.state_floats()) {
      parts.push_back(read(states, first, shape_.state_floats()));
    }
    return parts;
  }

 private:
  static void write(ggml_tensor* tensor, const auto& next) {
    std::vector<float> values(ggml_nelements(tensor));
    std::ranges::generate(values, next);
    ggml_backend_tensor_set(tensor, values.data(), 0, ggml_nbytes(tensor));
  }

  static std::vector<float> read(const ggml_tensor* tensor, int64_t first, int64_t count) {
    std::vector<float> values(count);
    ggml_backend_tensor_get(tensor, values.data(), first * sizeof(float), count * sizeof(float));
    return values;
  }

  ggml_tensor* input(const std::vector<int64_t>& sizes, float low, float high) {
    ggml_tensor* tensor = ggml_new_tensor(context(), GGML_TYPE_F32, 4, sizes.data());
    ggml_set_input(tensor);
    inputs_.emplace_back(tensor, std::uniform_real_distribution<float>(low, high));
    return tensor;
  }

  // The cache's first cell belongs to another sequence.
  ggml_tensor* copy_to_cache() {
    const int64_t floats = shape_.state_floats();
    cache_ = ggml_new_tensor_3d(context(), GGML_TYPE_F32, floats, shape_.sequences + 1,
                                shape_.snapshots);
    const size_t cell = cache_->nb[1];
    const auto states = [&](ggml_tensor* tensor, size_t stride, size_t offset) {
      return ggml_view_3d(context(), tensor, floats, shape_.sequences, shape_.kept(), cell, stride,
                          offset);
    };
    return ggml_cpy(context(),
                    states(node_, shape_.sequences * cell, shape_.output_floats() * sizeof(float)),
                    states(cache_, cache_->nb[2], cell));
  }

  Case shape_;
  ggml_context_ptr context_;
  ggml_backend_buffer_ptr memory_;
  std::vector<std::pair<ggml_tensor*, std::uniform_real_distribution<float>>> inputs_;
  ggml_tensor* node_ = nullptr;
  ggml_tensor* cache_ = nullptr;
  ggml_cgraph* graph_ = nullptr;
};
