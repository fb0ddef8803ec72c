// The driver's functions, found through the runtime, so that the library does not link to it.
#pragma once

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

namespace deltarule::detail::gpu {

// `name` with the signature that it has in CUDA 12.0; null if there is no driver.
template <typename Function>
Function driver_function(const char* name) {
  constexpr unsigned kVersion = 12000;
  void* function = nullptr;
  static_cast<void>(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault));
  return reinterpret_cast<Function>(function);
}

}  // namespace deltarule::detail::gpu
