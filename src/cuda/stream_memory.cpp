#include "cuda/stream_memory.hpp"

#include <cuda_runtime_api.h>

#include <map>
#include <mutex>

#include "cuda/runtime/device.hpp"
#include "cuda/runtime/relaxed_capture.hpp"

namespace deltarule::detail::gpu {
namespace {

// The default pool returns its memory to the driver at every synchronisation, and mapping it again
// takes longer than the kernels do. That threshold is the application's to set, so we keep a pool
// of our own, which holds on to at most this much.
constexpr uint64_t kRetainedBytes = uint64_t{512} << 20;

cudaMemPool_t pool_of(int32_t device) {
  static std::mutex mutex;
  static std::map<int32_t, cudaMemPool_t> pools;
  const std::scoped_lock lock(mutex);
  cudaMemPool_t& pool = pools[device];
  if (pool == nullptr) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device;
    if (cudaMemPoolCreate(&pool, &properties) != cudaSuccess) {
      return pool = nullptr;
    }
    uint64_t threshold = kRetainedBytes;
    static_cast<void>(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
  }
  return pool;
}

cudaError_t allocate(void** data, size_t bytes, int32_t device, cudaStream_t stream) {
  // A graph owns the memory that it allocates, whatever the pool.
  if (is_capturing(stream)) {
    return cudaMallocAsync(data, bytes, stream);
  }
  cudaMemPool_t pool = pool_of(device);
  return pool == nullptr ? cudaErrorNotSupported
                         : cudaMallocFromPoolAsync(data, bytes, pool, stream);
}

}  // namespace

StreamMemory::StreamMemory(size_t bytes, int32_t device, void* stream) : stream_(stream) {
  const RelaxedCapture relaxed;
  if (allocate(&data_, bytes, device, static_cast<cudaStream_t>(stream)) != cudaSuccess) {
    static_cast<void>(cudaGetLastError());
    data_ = nullptr;
  }
}

StreamMemory::~StreamMemory() {
  if (data_ != nullptr) {
    const RelaxedCapture relaxed;
    static_cast<void>(cudaFreeAsync(data_, static_cast<cudaStream_t>(stream_)));
  }
}

}  // namespace deltarule::detail::gpu
