// What the host asks of the CUDA runtime. Only a build with CUDA defines these, so callers stand
// under `if constexpr (kHasCuda)`.
#pragma once

#include <cstdint>

#include "core/status.hpp"
#include "plan/plan.hpp"

namespace deltarule::detail::gpu {

inline constexpr bool kHasCuda = DELTARULE_WITH_CUDA != 0;

// Refuses a device that does not exist, or that this build has no code for.
Status find_chip(int32_t device, Chip& chip);

bool is_capturing(void* stream);

// Kernels on `device` can use this pointer.
Status check_pointer(const char* name, const void* pointer, int32_t device, void* stream);

// Makes a device current on this thread until the end of the scope. A context that is current on it
// already, such as a green context, stays so. find_chip() has accepted the device.
class DeviceScope {
 public:
  DeviceScope() = default;
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  Status enter(int32_t device);

 private:
  bool pushed_ = false;
};

}  // namespace deltarule::detail::gpu
