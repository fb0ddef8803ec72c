// compare_llama MODEL.gguf [THREADS [DRAFTS]]: runs llama.cpp with and without the back end, in
// turns. Prints tokens per second, and fails unless the op reaches us and the logits agree.
#include <cstdlib>

#include "loaded_backend.hpp"
#include "session.hpp"

int main(int count, char** arguments) {
  const auto number = [&](int index, int absent) {
    return count > index ? static_cast<int>(std::strtol(arguments[index], nullptr, 10)) : absent;
  };
  const Settings settings{.threads = number(2, 1), .drafts = number(3, 0)};
  if (count < 2 || settings.threads < 1 || settings.drafts < 0) {
    return fail("usage: compare_llama MODEL.gguf [THREADS [DRAFTS]]");
  }
  const llama_model_ptr model = load_model(arguments[1]);
  if (!model) {
    return fail("llama.cpp could not load the model");
  }
  Session plain(model.get(),
                settings);  // a context keeps the devices that existed when it was made
  Session nudged(model.get(), settings, nudge_results);
  if (loaded_backend() == nullptr) {
    return fail("the back end did not load");
  }
  Session ours(model.get(), settings);
  for (int round = 0; round < kRounds; ++round) {
    const uint64_t earlier_ops = computed_ops();
    if (!plain.run() || computed_ops() != earlier_ops || !ours.run()) {
      return fail("llama.cpp failed, or used the back end where it should not");
    }
  }
  return nudged.run() && report(plain, nudged, ours, computed_ops()) ? EXIT_SUCCESS
                                                                     : fail("FAILED");
}
