#include "drop_in.hpp"

#include <algorithm>
#include <cstring>

#if DELTARULE_WITH_CUDA
#include <cuda_runtime_api.h>

#include "stream_memory.hpp"
#endif

namespace deltarule::adapters {
namespace {

void run_all(std::span<const deltarule_args> calls, const deltarule_context* context) {
  for (const deltarule_args& call : calls) {
    check(deltarule_forward(&call, context));
  }
}

// The most workspace that any of the calls needs.
size_t plan_all(std::span<const deltarule_args> calls, const deltarule_context* context) {
  size_t needed = 0;
  for (const deltarule_args& call : calls) {
    auto plan = defaults<deltarule_plan>();
    check(deltarule_plan_forward(&call, context, &plan));
    needed = std::max(needed, plan.workspace_bytes);
  }
  return needed;
}

#if DELTARULE_WITH_CUDA
// A plan has accepted `given`, which may be shorter than this release's struct.
void run_on_gpu(std::span<deltarule_args> calls, const deltarule_context& given, size_t needed) {
  deltarule_context context{};
  std::memcpy(&context, &given, given.struct_size);
  context.struct_size = sizeof(context);
  if (context.workspace != nullptr && context.workspace_bytes >= needed) {
    run_all(calls, &context);
    return;
  }
  const StreamMemory memory(needed, context.device_index, context.stream);
  context.workspace = memory.data();
  context.workspace_bytes = needed;
  if (memory.data() == nullptr) {
    // The kernels that these replace never run out of memory, so take one that needs none.
    for (deltarule_args& call : calls) {
      call.algorithm = DELTARULE_ALGORITHM_RECURRENT;
    }
  }
  run_all(calls, &context);
}
#endif

}  // namespace

void refuse(const char* name, const std::string& expected, const std::string& got) {
  throw Error(DELTARULE_INVALID_VALUE,
              (name + (": expected " + expected + ", got " + got)).c_str());
}

void check_sizes(const char* names, std::initializer_list<int64_t> sizes) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    if (size < 0) {
      refuse(names, "no negative size", std::to_string(size));
    }
    if (__builtin_mul_overflow(product, std::max<int64_t>(size, 1), &product) ||
        product > int64_t{1} << 48) {
      refuse(names, "a product of at most 2^48", "a larger one");
    }
  }
}

void narrow(deltarule_tensor& tensor, int axis, int64_t first, int64_t count, int64_t step) {
  tensor.data = advanced(static_cast<float*>(tensor.data), first * tensor.stride[axis]);
  tensor.stride[axis] *= step;
  tensor.shape[axis] = count;
}

deltarule_context current_gpu(void* stream) {
  int device = 0;
#if DELTARULE_WITH_CUDA
  static_cast<void>(cudaGetDevice(&device));  // it fails without a driver, which the call reports
#endif
  return cuda_context(device, stream);
}

void run_drop_in(std::span<deltarule_args> calls, const deltarule_context* context) {
  // A decode needs no workspace, and is short enough for a second round of checks to show.
  const bool decodes = calls.size() == 1 && calls.front().q.shape[1] == 1;
  [[maybe_unused]] const size_t needed = decodes ? 0 : plan_all(calls, context);
#if DELTARULE_WITH_CUDA
  if (needed > 0) {
    run_on_gpu(calls, *context, needed);
    return;
  }
#endif
  run_all(calls, context);
}

}  // namespace deltarule::adapters
