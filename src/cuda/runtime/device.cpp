#include "cuda/runtime/device.hpp"

#include <cuda_runtime.h>

#include <algorithm>
#include <initializer_list>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/launch.cuh"

namespace deltarule::detail::gpu {
namespace {

// The compute capabilities that the build has machine code for, and PTX.
constexpr std::initializer_list<int> kNativeCode = {DELTARULE_NATIVE_CODE};
constexpr std::initializer_list<int> kPtxCode = {DELTARULE_PTX_CODE};
constexpr int kHopper = 90;

struct Device {
  Chip chip;
  std::string obstacle;  // to running any of our code
};

// The driver takes the newest machine code of the GPU's generation, or else compiles the newest
// PTX.
Device match_code(int capability, Chip chip, int driver_version) {
  int native = 0;
  for (const int code : kNativeCode) {
    native = code / 10 == capability / 10 && code <= capability ? std::max(native, code) : native;
  }
  int ptx = 0;
  for (const int code : kPtxCode) {
    ptx = code <= capability ? std::max(ptx, code) : ptx;
  }
  chip.has_clusters = chip.overlaps_launches = (native > 0 ? native : ptx) >= kHopper;
  chip.has_wgmma = native == kHopper;
  const std::string name = "sm_" + std::to_string(capability);
  if (native == 0 && ptx == 0) {
    return {chip, name + ", which this build has no code for (see CMAKE_CUDA_ARCHITECTURES)"};
  }
  if (native == 0 && driver_version / 10 < CUDART_VERSION / 10) {
    return {chip, name + ", whose driver is too old to compile this build's PTX"};
  }
  return {chip, {}};
}

struct Machine {
  cudaError_t error = cudaSuccess;
  std::vector<Device> devices;
};

// Reading attributes creates no context on the devices.
Machine survey() {
  Machine machine;
  int count = 0;
  int driver_version = 0;
  machine.error = cudaGetDeviceCount(&count);
  static_cast<void>(cudaDriverGetVersion(&driver_version));
  for (int device = 0; machine.error == cudaSuccess && device < count; ++device) {
    const auto attribute = [&](cudaDeviceAttr which) {
      int value = 0;
      if (const cudaError_t error = cudaDeviceGetAttribute(&value, which, device)) {
        machine.error = error;
      }
      return value;
    };
    machine.devices.push_back(
        match_code(10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                       attribute(cudaDevAttrComputeCapabilityMinor),
                   {.multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
                    .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)},
                   driver_version));
  }
  return machine;
}

const Machine& this_machine() {
  static const Machine machine = survey();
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
  const Machine& machine = this_machine();
  if (machine.error != cudaSuccess) {
    return {DELTARULE_UNSUPPORTED,
            cuda_status(machine.error, "context.device: no usable CUDA device").message};
  }
  if (device < 0 || device >= std::ssize(machine.devices)) {
    return invalid("context.device_index",
                   "an ordinal below " + std::to_string(machine.devices.size()), device);
  }
  const Device& found = machine.devices[device];
  chip = found.chip;
  if (!found.obstacle.empty()) {
    return {
        DELTARULE_UNSUPPORTED,
        invalid("context.device_index", "a GPU that can run our kernels", found.obstacle).message};
  }
  return {};
}

// Two threads may launch one kernel with different sizes, so this asks for all that a block can
// have.
Status reserve_shared_memory(const void* kernel, size_t bytes, const Chip& chip) {
  if (bytes > static_cast<size_t>(chip.shared_bytes)) {
    return {DELTARULE_DEVICE_ERROR, "a kernel needs more shared memory than its plan allowed"};
  }
  int device = 0;
  DELTARULE_TRY(cuda_status(cudaGetDevice(&device), "finding the current device"));
  return cuda_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                          this_machine().devices.at(device).chip.shared_bytes),
                     "reserving shared memory");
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
