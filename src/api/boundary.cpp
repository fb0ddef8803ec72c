#include "api/boundary.hpp"

#include <array>
#include <string_view>

#include "api/tensor_checks.hpp"
#include "plan/chip.hpp"

namespace deltarule::detail {
namespace {

// Fixed in size, so that reporting a failure cannot itself fail.
thread_local std::array<char, 512> last_error;

bool runs_on(int32_t device, int32_t isa) {
  if (device == DELTARULE_CPU) {
    return isa >= DELTARULE_ISA_BEST && isa <= DELTARULE_ISA_AVX512;
  }
  return isa == DELTARULE_ISA_BEST || isa == DELTARULE_ISA_SM80 || isa == DELTARULE_ISA_SM90;
}

}  // namespace

deltarule_status fail(deltarule_status code, const char* message) noexcept {
  last_error[std::string_view(message).copy(last_error.data(), last_error.size() - 1)] = '\0';
  return code;
}

Status check_struct(const char* name, const void* given, size_t least_bytes, size_t most_bytes) {
  if (given == nullptr) {
    return invalid(name, "a pointer to a struct", "null");
  }
  const uint32_t bytes = *static_cast<const uint32_t*>(given);
  if (bytes < least_bytes || bytes > most_bytes || bytes % alignof(void*) != 0) {
    return invalid(
        std::string(name) + ".struct_size",
        "the struct's size in this release (" + std::to_string(most_bytes) + ") or an earlier one",
        bytes);
  }
  return {};
}

Status read_args(const deltarule_args* given, deltarule_args& args) {
  return read_struct("args", given, offsetof(deltarule_args, cu_seqlens), args);
}

Status read_context(const deltarule_context* given, deltarule_context& context) {
  if (given == nullptr) {
    context = {};
    context.struct_size = sizeof(context);
    return {};
  }
  DELTARULE_TRY(read_struct("context", given, offsetof(deltarule_context, stream), context));
  DELTARULE_TRY(check_choice("context.device", context.device, DELTARULE_CUDA));
  if (!runs_on(context.device, context.isa)) {
    return invalid("context.isa", "a deltarule_isa of that device", context.isa);
  }
  if (context.threads < 0) {
    return invalid("context.threads", "0 or more", context.threads);
  }
  // Whoever forgets `device` would have the CPU read a GPU's memory.
  DELTARULE_TRY(check_needs("context.stream", context.stream != nullptr, "device DELTARULE_CUDA",
                            context.device == DELTARULE_CUDA));
  DELTARULE_TRY(check_needs("context.pool", context.pool != nullptr, "parallel_for",
                            context.parallel_for != nullptr));
  if (context.shared_bytes != 0 && context.shared_bytes < kLeastSharedBytes) {
    return invalid("context.shared_bytes", "0, or at least " + std::to_string(kLeastSharedBytes),
                   context.shared_bytes);
  }
  if (context.multiprocessors != 0 && context.multiprocessors < kFewestMultiprocessors) {
    return invalid("context.multiprocessors",
                   "0, or at least " + std::to_string(kFewestMultiprocessors),
                   context.multiprocessors);
  }
  return {};
}

Status write_plan(deltarule_plan plan, deltarule_plan* given) {
  DELTARULE_TRY(check_struct("plan", given, offsetof(deltarule_plan, kernel), sizeof(plan)));
  plan.struct_size = given->struct_size;
  std::memcpy(given, &plan, plan.struct_size);
  return {};
}

}  // namespace deltarule::detail

const char* deltarule_last_error(void) { return deltarule::detail::last_error.data(); }

void deltarule_set_last_error(const char* message) {
  // A copy first, since `message` may lie in the last error itself.
  std::array<char, sizeof(deltarule::detail::last_error)> copy{};
  std::string_view(message == nullptr ? "" : message).copy(copy.data(), copy.size() - 1);
  deltarule::detail::last_error = copy;
}
