// A libFuzzer target in two halves. It builds a small valid call with arbitrary indices and runs it
// on the CPU, where a sanitizer sees any stray access. Then it overwrites fields with arbitrary
// values, and checks and plans the result for the CPU and for several GPUs.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "../cpp/random/call.hpp"
#include "api/gpu_call.hpp"
#include "deltarule/deltarule.hpp"

namespace deltarule::test {
namespace {

constexpr detail::Chip kChips[] = {
    {108, 166912}, {1, 101376, true, true}, {132, 232448, true, true, true}};

void require(bool holds, const char* claim) {
  if (!holds) {
    std::fprintf(stderr, "failed: %s (%s)\n", claim, deltarule_last_error());
    std::abort();
  }
}

std::shared_ptr<void> host_copy(std::span<const std::byte> bytes) {
  return {std::memcpy(std::malloc(bytes.size()), bytes.data(), bytes.size()), std::free};
}

void run_on_cpu(RandomCall& call, const Choices& choices) {
  deltarule_context context = cpu_context(1);
  context.isa = static_cast<int32_t>(choices.between(DELTARULE_ISA_BEST, DELTARULE_ISA_AVX512));
  call.args.algorithm = static_cast<int32_t>(
      choices.between(DELTARULE_ALGORITHM_AUTO, DELTARULE_ALGORITHM_REFERENCE));
  const deltarule_status status = call.run(context);
  require(status == DELTARULE_OK || status == DELTARULE_UNSUPPORTED, "a valid call is accepted");
  if (status != DELTARULE_OK || call.args.out.dtype == 0) {
    return;
  }
  deltarule_args strict = call.args;
  strict.faults = {};
  const deltarule_status checked = deltarule_check_indices(&strict);
  const deltarule_status run = deltarule_forward(&strict, &context);
  // Only the call itself reads the log.
  require(run == checked || (checked == DELTARULE_OK && call.drafts.log.dtype != 0),
          "deltarule_check_indices() refuses what the call does");
}

// Leaves it dense and without a pointer, as when planning, so that larger views do not overlap.
void resize(deltarule_tensor& tensor, int axis, int64_t size) {
  tensor.shape[axis] = size;
  tensor.data = nullptr;
  uint64_t inner = 1;
  for (int outer = std::clamp(tensor.rank, 0, DELTARULE_MAX_RANK) - 1; outer >= 0; --outer) {
    tensor.stride[outer] = static_cast<int64_t>(inner);
    inner *= tensor.shape[outer];
  }
}

// Changes B, T or the heads wherever they appear, so that huge calls pass the checks of agreement.
void resize_everywhere(RandomCall& call, int axis, int64_t size) {
  deltarule_args& args = call.args;
  deltarule_gradients& gradients = call.gradients;
  if (axis == 0 && args.cu_seqlens.dtype != 0) {
    resize(args.cu_seqlens, 0, size == INT64_MAX ? size : size + 1);
  } else {
    for (deltarule_tensor* rows :
         {&args.q, &args.k, &args.v, &args.g, &args.beta, &args.w, &args.out, &call.layer.norm_gate,
          &gradients.out, &gradients.q, &gradients.k, &gradients.v, &gradients.g, &gradients.beta,
          &gradients.w, &gradients.norm_gate}) {
      resize(*rows, axis, size);
    }
  }
  if (axis != 1) {
    for (deltarule_tensor* states : {&args.initial_state, &args.final_state,
                                     &gradients.initial_state, &gradients.final_state}) {
      resize(*states, axis / 2, size);
    }
  }
}

// Spares the pointers in `args`: no check can tell whether a host pointer may be read.
void corrupt(RandomCall& call, FuzzedDataProvider& input, const Choices& choices) {
  using Bytes = std::pair<void*, size_t>;
  while (input.remaining_bytes() > 0) {
    const auto value = input.ConsumeIntegral<int64_t>() >> choices.between(0, 63);
    if (choices.maybe()) {
      resize_everywhere(call, choices.pick({0, 1, 2}), value);
      continue;
    }
    const auto [start, bytes] = choices.pick<Bytes>({{&call.args, offsetof(deltarule_args, drafts)},
                                                     {&call.drafts, sizeof(call.drafts)},
                                                     {&call.layer, sizeof(call.layer)},
                                                     {&call.flush, sizeof(call.flush)},
                                                     {&call.gradients, sizeof(call.gradients)}});
    const int64_t word = choices.between(0, static_cast<int64_t>(bytes / sizeof(value)) - 1);
    std::memcpy(static_cast<char*>(start) + word * sizeof(value), &value, sizeof(value));
  }
}

void require_named_refusal() {
  require(std::strstr(deltarule_last_error(), ": ") != nullptr, "a refusal names its argument");
}

void plan_everywhere(const RandomCall& call) {
  deltarule_plan plan{};
  if (call.plan(cpu_context(), plan) != DELTARULE_OK) {
    require_named_refusal();
  }
  for (int32_t chip = 0; chip < std::ssize(kChips); ++chip) {
    const deltarule_context context = cuda_context(chip, nullptr);
    // A flush has no plan, but this build checks it and then has no kernel to run.
    deltarule_flush_log(&call.flush, &context);
    if (call.plan(context, plan) != DELTARULE_OK) {
      require_named_refusal();
      continue;
    }
    require(plan.workspace_bytes <= INT64_MAX, "the workspace's size has not wrapped");
    require(!std::string_view(plan.kernel).starts_with("sm90") || kChips[chip].has_wgmma,
            "only Hopper gets Hopper's kernel");
  }
}

}  // namespace
}  // namespace deltarule::test

// Takes the place of the static library's, so that a build without CUDA has GPUs to plan for.
deltarule::detail::Status deltarule::detail::select_chip(const deltarule_context& context,
                                                         Chip& chip) {
  chip = test::kChips[context.device_index];
  return {};
}

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  namespace test = deltarule::test;
  FuzzedDataProvider input(data, size);
  const test::Choices choices{
      [&](int64_t low, int64_t high) { return input.ConsumeIntegralInRange(low, high); }};
  const auto use =
      static_cast<test::Use>(choices.between(0, static_cast<int>(test::Use::kLayerBackward)));
  test::RandomCall call(use, {.wild_indices = true}, choices, test::host_copy);
  if (choices.maybe()) {
    test::run_on_cpu(call, choices);
  }
  test::corrupt(call, input, choices);
  test::plan_everywhere(call);
  return 0;
}
