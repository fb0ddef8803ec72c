#include "cuda/device.hpp"

#include <cuda_runtime.h>

#include <vector>

#include "api/tensor_checks.hpp"
#include "cuda/launch.cuh"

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
  if (elsewhere || unknown) {
    return invalid(name, "memory on CUDA device " + std::to_string(device),
                   unknown ? "host memory" : "memory on device " + std::to_string(memory.device));
  }
  return {};
}

Status DeviceScope::enter(int32_t device) {
  int current = 0;
  DELTARULE_TRY(cuda_status(cudaGetDevice(&current), "reading the current device"));
  // Even if it is current already: a new thread has no context until this call binds one.
  DELTARULE_TRY(cuda_status(cudaSetDevice(device), "selecting the device"));
  earlier_ = current == device ? -1 : current;
  return {};
}

DeviceScope::~DeviceScope() {
  if (earlier_ >= 0) {
    static_cast<void>(cudaSetDevice(earlier_));
  }
}

}  // namespace deltarule::detail::gpu
