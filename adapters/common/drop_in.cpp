#include "drop_in.hpp"

#include <algorithm>
#include <vector>

#include "api/forward.hpp"
#include "api/tensor_checks.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/stream_memory.hpp"

namespace deltarule::detail {
namespace {

Status prepare_all(std::span<const deltarule_args> args, const deltarule_context& context,
                   std::span<ForwardCall> calls) {
  for (size_t index = 0; index < args.size(); ++index) {
    DELTARULE_TRY(calls[index].prepare(&args[index], &context));
  }
  return {};
}

Status run_all(std::span<ForwardCall> calls, void* workspace, size_t workspace_bytes) {
  for (ForwardCall& call : calls) {
    call.context.workspace = workspace;
    call.context.workspace_bytes = workspace_bytes;
    DELTARULE_TRY(call.run());
  }
  return {};
}

Status run_in(std::span<deltarule_args> args, const deltarule_context& context,
              std::span<ForwardCall> calls) {
  DELTARULE_TRY(prepare_all(args, context, calls));
  if constexpr (gpu::kHasCuda) {
    size_t needed = 0;
    for (const ForwardCall& call : calls) {
      needed = std::max(needed, call.route.plan.workspace_bytes);
    }
    if (needed > (context.workspace == nullptr ? 0 : context.workspace_bytes)) {
      gpu::DeviceScope scope;
      DELTARULE_TRY(scope.enter(context.device_index));
      const gpu::StreamMemory memory(needed, context.device_index, context.stream);
      if (memory.data() != nullptr) {
        return run_all(calls, memory.data(), needed);
      }
      // The kernels that these replace never run out of memory, so take one that needs none.
      for (deltarule_args& stepped : args) {
        stepped.algorithm = DELTARULE_ALGORITHM_RECURRENT;
      }
      std::vector<ForwardCall> stepped_calls(args.size());
      DELTARULE_TRY(prepare_all(args, context, stepped_calls));
      return run_all(stepped_calls, nullptr, 0);
    }
  }
  return run_all(calls, context.workspace, context.workspace_bytes);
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

Status run_drop_in(std::span<deltarule_args> calls, const deltarule_context& context) {
  if (calls.size() == 1) {
    ForwardCall call;  // on the stack: a decode step allocates nothing
    return run_in(calls, context, {&call, 1});
  }
  std::vector<ForwardCall> prepared(calls.size());
  return run_in(calls, context, prepared);
}

}  // namespace deltarule::detail
