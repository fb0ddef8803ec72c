#include "drop_in.hpp"

#include <algorithm>

#include "api/tensor_checks.hpp"
#include "cuda/device.hpp"
#include "cuda/stream_memory.hpp"

namespace deltarule::detail {
namespace {

Status status_of(deltarule_status code) {
  return code == DELTARULE_OK ? Status{} : Status{code, deltarule_last_error()};
}

Status run_all(std::span<const deltarule_args> calls, const deltarule_context& context) {
  for (const deltarule_args& args : calls) {
    DELTARULE_TRY(status_of(deltarule_forward(&args, &context)));
  }
  return {};
}

}  // namespace

Status check_sizes(const char* names, std::initializer_list<int64_t> sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (size < 0) {
      return invalid(names, "no negative size", size);
    }
    if (__builtin_mul_overflow(product, std::max<int64_t>(size, 1), &product) ||
        product > kMaxSpanBytes) {
      return invalid(names, "a product of at most 2^48", "a larger one");
    }
  }
  return {};
}

Status run_drop_in(std::span<deltarule_args> calls, deltarule_context context) {
  size_t needed = 0;
  for (const deltarule_args& args : calls) {
    deltarule_plan plan{};
    plan.struct_size = sizeof(plan);
    DELTARULE_TRY(status_of(deltarule_plan_forward(&args, &context, &plan)));
    needed = std::max(needed, plan.workspace_bytes);
  }
  if constexpr (gpu::kHasCuda) {
    if (needed > (context.workspace == nullptr ? 0 : context.workspace_bytes)) {
      gpu::DeviceScope scope;
      DELTARULE_TRY(scope.enter(context.device_index));
      const gpu::StreamMemory memory(needed, context.device_index, context.stream);
      context.workspace = memory.data();
      context.workspace_bytes = needed;
      // The kernels that these replace never run out of memory, so fall back on one that needs
      // none.
      if (memory.data() == nullptr) {
        for (deltarule_args& args : calls) {
          args.algorithm = DELTARULE_ALGORITHM_RECURRENT;
        }
      }
      return run_all(calls, context);
    }
  }
  return run_all(calls, context);
}

}  // namespace deltarule::detail
