// A prompt and some decode steps in llama.cpp, with their logits and their speed.
#pragma once

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama-cpp.h"
#include "relative_error.hpp"

constexpr int kPromptTokens = 512;
constexpr int kDecodeSteps = 32;
constexpr int kRounds = 5;

inline int fail(const char* reason) {
  std::fprintf(stderr, "%s\n", reason);
  return EXIT_FAILURE;
}

inline llama_model_ptr load_model(const char* path) {
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) {
          std::fputs(text, stderr);
        }
      },
      nullptr);
  llama_backend_init();
  return llama_model_ptr(llama_model_load_from_file(path, llama_model_default_params()));
}

// Moves each of the op's results to the next float, up and down in turn.
inline bool nudge_results(ggml_tensor* node, bool asking, void* /*user*/) {
  if (asking) {
    return node->op == GGML_OP_GATED_DELTA_NET;
  }
  std::vector<float> values(ggml_nelements(node));
  ggml_backend_tensor_get(node, values.data(), 0, ggml_nbytes(node));
  float direction = INFINITY;
  for (float& value : values) {
    value = std::nextafter(value, direction);
    direction = -direction;
  }
  ggml_backend_tensor_set(node, values.data(), 0, ggml_nbytes(node));
  return true;
}

struct Settings {
  int threads = 1;
  int drafts = 0;  // each step takes that many more tokens, and some are then rolled back
};

class Session {
 public:
  Session(llama_model* model, Settings settings,
          ggml_backend_sched_eval_callback observer = nullptr)
      : vocabulary_(llama_vocab_n_tokens(llama_model_get_vocab(model))), drafts_(settings.drafts) {
    llama_context_params options = llama_context_default_params();
    options.n_ctx = kPromptTokens + kDecodeSteps * (1 + drafts_);
    options.n_threads = options.n_threads_batch = settings.threads;
    options.n_rs_seq = drafts_;
    options.cb_eval = observer;
    context_.reset(llama_init_from_model(model, options));
  }

  bool run() {
    if (!context_) {
      return false;
    }
    llama_memory_clear(llama_get_memory(context_.get()), true);
    logits_.clear();
    position_ = 0;
    return feed(1, kPromptTokens, prefill_rate_) && feed(kDecodeSteps, 1 + drafts_, decode_rate_);
  }

  void print(const char* name) const {
    std::printf("%-10s prefill %8.1f tokens/s, decode %7.1f tokens/s\n", name, prefill_rate_,
                decode_rate_);
  }

  [[nodiscard]] const std::vector<float>& logits() const { return logits_; }

 private:
  bool feed(int calls, int length, double& best_rate) {
    std::vector<llama_token> tokens(length);
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) {
      std::ranges::generate(tokens, [&] { return position_++ * 7919 % vocabulary_; });
      if (llama_decode(context_.get(), llama_batch_get_one(tokens.data(), length)) != 0) {
        return false;
      }
      const float* last = llama_get_logits_ith(context_.get(), -1);
      logits_.insert(logits_.end(), last, last + vocabulary_);
      if (!roll_back(call % (1 + drafts_))) {
        return false;
      }
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best_rate = std::max(best_rate, calls * length / seconds.count());
    return true;
  }

  bool roll_back(int tokens) {
    position_ -= tokens;
    return tokens == 0 || llama_memory_seq_rm(llama_get_memory(context_.get()), 0, position_, -1);
  }

  int vocabulary_;
  int drafts_;
  int position_ = 0;
  llama_context_ptr context_;
  std::vector<float> logits_;
  double prefill_rate_ = 0;
  double decode_rate_ = 0;
};

// ggml rounds the activations for quantised weights and on a GPU, which amplifies a change in the
// last bit. The yardstick is how far its logits move when its own op's results change by that bit.
inline bool report(const Session& plain, const Session& nudged, const Session& ours, uint64_t ops) {
  constexpr double kLogitTolerance = 1e-4;
  plain.print("ggml");
  ours.print("deltarule");
  const double error = relative_error(ours.logits(), plain.logits());
  const double own_error = relative_error(nudged.logits(), plain.logits());
  std::printf("%d ops reached us; logits differ by %.1e; a last-bit change moves ggml's by %.1e\n",
              static_cast<int>(ops), error, own_error);
  return ops > 0 && error < std::max(kLogitTolerance, 2 * own_error);
}
