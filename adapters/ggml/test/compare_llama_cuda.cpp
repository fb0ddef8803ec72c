// compare_llama_cuda MODEL.gguf [DRAFTS]: runs llama.cpp on the GPU with and without us, in turns.
// Prints tokens per second, and fails unless the op reaches us and the logits agree.
#include <cstdlib>

#include "cuda_switch.hpp"
#include "session.hpp"

namespace {

bool run_without_us(Session& session) {
  const uint64_t earlier_ops = ggml_cuda_deltarule_op_count();
  use_deltarule(false);
  const bool ran = session.run();
  use_deltarule(true);
  return ran && ggml_cuda_deltarule_op_count() == earlier_ops;
}

}  // namespace

int main(int count, char** arguments) {
  const Settings settings{
      .drafts = count > 2 ? static_cast<int>(std::strtol(arguments[2], nullptr, 10)) : 0};
  if (count < 2 || settings.drafts < 0) {
    return fail("usage: compare_llama_cuda MODEL.gguf [DRAFTS]");
  }
  const llama_model_ptr model = load_model(arguments[1]);
  if (!model) {
    return fail("llama.cpp could not load the model");
  }
  Session plain(model.get(), settings);
  Session nudged(model.get(), settings, nudge_results);
  Session ours(model.get(), settings);
  for (int round = 0; round < kRounds; ++round) {
    if (!run_without_us(plain) || !ours.run()) {
      return fail("llama.cpp failed, or used us where it should not");
    }
  }
  return run_without_us(nudged) && report(plain, nudged, ours, ggml_cuda_deltarule_op_count())
             ? EXIT_SUCCESS
             : fail("FAILED");
}
