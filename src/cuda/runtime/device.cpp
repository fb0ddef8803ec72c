#include "cuda/runtime/device.hpp"

#include <cuda_runtime.h>

#include <map>
#include <mutex>
#include <vector>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/launch.cuh"

namespace deltarule::detail::gpu {
namespace {

struct Machine {
  cudaError_t error = cudaSuccess;
  std::vector<Chip> chips;
};

// Reading attributes creates no context on the devices.
Machine survey() {
  Machine machine;
  int count = 0;
  machine.error = cudaGetDeviceCount(&count);
  for (int device = 0; machine.error == cudaSuccess && device < count; ++device) {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      if (const cudaError_t error = cudaDeviceGetAttribute(&value, which, device)) {
        machine.error = error;
      }
      return value;
    };
    machine.chips.push_back({.capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                                           attribute(cudaDevAttrComputeCapabilityMinor),
                             .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                             .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)});
  }
  return machine;
}

// The runtime's cudaSetDevice cannot be undone: it replaces a context of the caller's own with the
// primary one, and going back to a device that the thread had never used creates a context there.
struct ContextCalls {
  PFN_cuCtxGetCurrent_v4000 current = driver_function<decltype(current)>("cuCtxGetCurrent");
  PFN_cuCtxPushCurrent_v4000 push = driver_function<decltype(push)>("cuCtxPushCurrent");
  PFN_cuCtxPopCurrent_v4000 pop = driver_function<decltype(pop)>("cuCtxPopCurrent");
  PFN_cuDevicePrimaryCtxRetain_v7000 retain =
      driver_function<decltype(retain)>("cuDevicePrimaryCtxRetain");
};

const ContextCalls& context_calls() {
  static const ContextCalls calls;
  return calls;
}

// Retained once and for good, as the runtime does. Null on failure.
CUcontext primary_context(int32_t device) {
  static std::mutex mutex;
  static std::map<int32_t, CUcontext> contexts;
  const std::scoped_lock lock(mutex);
  CUcontext& context = contexts[device];
  if (context == nullptr && context_calls().retain(&context, device) != CUDA_SUCCESS) {
    context = nullptr;
  }
  return context;
}

}  // namespace

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  return cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &capture) == cudaSuccess &&
         capture == cudaStreamCaptureStatusActive;
}

Status find_chip(int32_t device, Chip& chip) {
  static const Machine machine = survey();
  if (machine.error != cudaSuccess) {
    return {DELTARULE_UNSUPPORTED,
            cuda_status(machine.error, "context.device: no usable CUDA device").message};
  }
  if (device < 0 || device >= std::ssize(machine.chips)) {
    return invalid("context.device_index",
                   "an ordinal below " + std::to_string(machine.chips.size()), device);
  }
  chip = machine.chips[device];
  constexpr bool kHopperOnly = DELTARULE_HOPPER_ONLY != 0;
  if (kHopperOnly ? chip.capability != 90 : chip.capability < 80) {
    return {DELTARULE_UNSUPPORTED,
            invalid("context.device_index", kHopperOnly ? "an sm_90 GPU" : "a GPU from sm_80 on",
                    "sm_" + std::to_string(chip.capability))
                .message};
  }
  return {};
}

Status check_pointer(const char* name, const void* pointer, int32_t device, void* stream) {
  cudaPointerAttributes memory{};
  DELTARULE_TRY(cuda_status(cudaPointerGetAttributes(&memory, pointer), name));
  const bool elsewhere = memory.type == cudaMemoryTypeDevice && memory.device != device;
  // Memory that a graph allocates is not mapped until the graph runs.
  const bool unknown = memory.type == cudaMemoryTypeUnregistered && !is_capturing(stream);
  // Registered host memory may have another address on the device, or none.
  const bool unmapped = memory.type == cudaMemoryTypeHost && memory.devicePointer != pointer;
  if (elsewhere || unknown || unmapped) {
    return invalid(name, "memory on CUDA device " + std::to_string(device),
                   elsewhere ? "memory on device " + std::to_string(memory.device) : "host memory");
  }
  return {};
}

Status DeviceScope::enter(int32_t device) {
  const ContextCalls& calls = context_calls();
  CUcontext context = nullptr;
  int current = 0;
  if (calls.current(&context) == CUDA_SUCCESS && context != nullptr &&
      cudaGetDevice(&current) == cudaSuccess && current == device) {
    return {};
  }
  context = primary_context(device);
  pushed_ = context != nullptr && calls.push(context) == CUDA_SUCCESS;
  if (!pushed_) {
    return {DELTARULE_DEVICE_ERROR,
            "context.device_index: the driver gave no context on device " + std::to_string(device)};
  }
  return {};
}

DeviceScope::~DeviceScope() {
  if (pushed_) {
    CUcontext ours = nullptr;
    static_cast<void>(context_calls().pop(&ours));
  }
}

}  // namespace deltarule::detail::gpu
