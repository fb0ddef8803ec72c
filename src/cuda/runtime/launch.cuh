// The one way to start a kernel.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <string>

#include "core/status.hpp"
#include "cuda/runtime/queue.hpp"

namespace deltarule::detail::gpu {

struct Grid {
  dim3 blocks;
  unsigned threads = 0;
  size_t shared_bytes = 0;
  unsigned cluster_blocks = 1;
  // May start before the previous kernel ends, and so must call ptx::wait_for_prior_grid() before
  // it touches global memory.
  bool overlaps_prior = false;
};

inline Status cuda_status(cudaError_t error, const char* action) {
  if (error == cudaSuccess) {
    return {};
  }
  // The caller's next cudaGetLastError() must not see an error that we have reported.
  static_cast<void>(cudaGetLastError());
  return {DELTARULE_DEVICE_ERROR, std::string(action) + ": " + cudaGetErrorString(error)};
}

template <typename... Parameters, typename... Arguments>
Status launch(void (*kernel)(Parameters...), const Grid& grid, const Queue& queue,
              const Arguments&... arguments) {
  constexpr size_t kDefaultSharedBytes = size_t{48} * 1024;
  // Two threads may launch one kernel with different sizes, so ask for all that a block can have.
  if (grid.shared_bytes > kDefaultSharedBytes) {
    DELTARULE_TRY(
        cuda_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                         queue.chip.shared_bytes),
                    "reserving shared memory"));
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.cluster_blocks, 1, 1};
  }
  // Later chips run our sm_80 PTX, which cannot wait for the prior grid.
  if (grid.overlaps_prior && queue.chip.capability == 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{grid.blocks,       dim3(grid.threads),
                                  grid.shared_bytes, static_cast<cudaStream_t>(queue.stream),
                                  attributes,        count};
  return cuda_status(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace deltarule::detail::gpu
