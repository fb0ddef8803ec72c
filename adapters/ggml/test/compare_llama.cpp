// compare_llama MODEL.gguf [THREADS]: runs llama.cpp with and without the back end, in turns.
// Prints tokens per second, and fails unless the op reaches the back end and the logits agree.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <vector>

#include "llama-cpp.h"
#include "loaded_backend.hpp"

namespace {

constexpr int kPromptTokens = 512;
constexpr int kDecodeTokens = 32;
constexpr int kRounds = 5;

constexpr double kLogitTolerance = 1e-4;

// Moves each of the op's results to the next float, up and down in turn.
bool nudge_results(ggml_tensor* node, bool asking, void* /*user*/) {
  if (asking) {
    return node->op == GGML_OP_GATED_DELTA_NET;
  }
  float direction = INFINITY;
  for (float& value : std::span(static_cast<float*>(node->data), ggml_nelements(node))) {
    value = std::nextafter(value, direction);
    direction = -direction;
  }
  return true;
}

class Session {
 public:
  Session(llama_model* model, int threads, ggml_backend_sched_eval_callback observer = nullptr)
      : vocabulary_(llama_vocab_n_tokens(llama_model_get_vocab(model))) {
    llama_context_params options = llama_context_default_params();
    options.n_ctx = kPromptTokens + kDecodeTokens;
    options.n_threads = options.n_threads_batch = threads;
    options.cb_eval = observer;
    context_.reset(llama_init_from_model(model, options));
  }

  bool run() {
    if (!context_) {
      return false;
    }
    llama_memory_clear(llama_get_memory(context_.get()), true);
    logits_.clear();
    return feed(0, 1, kPromptTokens, prefill_rate_) &&
           feed(kPromptTokens, kDecodeTokens, 1, decode_rate_);
  }

  void print(const char* name) const {
    std::printf("%-10s prefill %8.1f tokens/s, decode %7.1f tokens/s\n", name, prefill_rate_,
                decode_rate_);
  }

  [[nodiscard]] const std::vector<float>& logits() const { return logits_; }

 private:
  bool feed(int position, int calls, int length, double& best_rate) {
    std::vector<llama_token> tokens(length);
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) {
      std::ranges::generate(tokens, [&] { return position++ * 7919 % vocabulary_; });
      if (llama_decode(context_.get(), llama_batch_get_one(tokens.data(), length)) != 0) {
        return false;
      }
      const float* last = llama_get_logits_ith(context_.get(), -1);
      logits_.insert(logits_.end(), last, last + vocabulary_);
    }
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best_rate = std::max(best_rate, calls * length / seconds.count());
    return true;
  }

  int vocabulary_;
  llama_context_ptr context_;
  std::vector<float> logits_;
  double prefill_rate_ = 0;
  double decode_rate_ = 0;
};

int fail(const char* reason) {
  std::fprintf(stderr, "%s\n", reason);
  return EXIT_FAILURE;
}

}  // namespace

int main(int count, char** arguments) {
  const int threads = count > 2 ? static_cast<int>(std::strtol(arguments[2], nullptr, 10)) : 1;
  if (count < 2 || threads < 1) {
    return fail("usage: compare_llama MODEL.gguf [THREADS]");
  }
  llama_log_set(
      [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_WARN || level == GGML_LOG_LEVEL_ERROR) {
          std::fputs(text, stderr);
        }
      },
      nullptr);
  llama_backend_init();
  const llama_model_ptr model(
      llama_model_load_from_file(arguments[1], llama_model_default_params()));
  if (!model) {
    return fail("llama.cpp could not load the model");
  }
  Session plain(model.get(), threads);  // a context keeps the devices that existed when it was made
  Session nudged(model.get(), threads, nudge_results);
  if (loaded_backend() == nullptr) {
    return fail("the back end did not load");
  }
  Session ours(model.get(), threads);
  for (int round = 0; round < kRounds; ++round) {
    const uint64_t earlier_ops = computed_ops();
    if (!plain.run() || computed_ops() != earlier_ops || !ours.run()) {
      return fail("llama.cpp failed, or used the back end where it should not");
    }
  }
  plain.print("ggml");
  ours.print("deltarule");
  const double error = relative_error(ours.logits(), plain.logits());
  // With quantised weights ggml rounds the activations too, which amplifies a change in the last
  // bit. The yardstick is how far it moves when its own op's results change by that bit.
  const double own_error = nudged.run() ? relative_error(nudged.logits(), plain.logits()) : 0;
  std::printf("%d ops a round reached the back end\n", static_cast<int>(computed_ops() / kRounds));
  std::printf("logits differ by %.1e; a last-bit change moves ggml's own by %.1e\n", error,
              own_error);
  return computed_ops() > 0 && error < std::max(kLogitTolerance, 2 * own_error) ? EXIT_SUCCESS
                                                                                : fail("FAILED");
}
