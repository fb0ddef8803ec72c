#include "stream_memory.hpp"

#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <map>
#include <mutex>

namespace deltarule::adapters {
namespace {

// Found through the runtime, so that the library loads where there is no driver.
template <typename Function>
Function driver_function(const char* name) {
  constexpr unsigned kVersion = 12000;
  void* function = nullptr;
  static_cast<void>(cudaGetDriverEntryPointByVersion(name, &function, kVersion, cudaEnableDefault));
  return reinterpret_cast<Function>(function);
}

// The runtime's cudaSetDevice would replace a context of the caller's own for good.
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

// The handle that `create` has made for `device`, once and for good. Null for as long as it fails.
template <typename Handle>
Handle kept_for(int32_t device, Handle (*create)(int32_t)) {
  static std::mutex mutex;
  static std::map<int32_t, Handle> handles;
  const std::scoped_lock lock(mutex);
  Handle& handle = handles[device];
  if (handle == nullptr) {
    handle = create(device);
  }
  return handle;
}

CUcontext retain_primary_context(int32_t device) {
  CUcontext context = nullptr;
  return context_calls().retain(&context, device) == CUDA_SUCCESS ? context : nullptr;
}

bool is_current(int32_t device) {
  CUcontext context = nullptr;
  int current = 0;
  return context_calls().current(&context) == CUDA_SUCCESS && context != nullptr &&
         cudaGetDevice(&current) == cudaSuccess && current == device;
}

// The default pool returns its memory to the driver at every synchronisation, and mapping it again
// takes longer than the kernels do. That threshold is the application's to set, so we keep a pool
// of our own.
cudaMemPool_t create_pool(int32_t device) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = device;
  cudaMemPool_t pool = nullptr;
  if (cudaMemPoolCreate(&pool, &properties) != cudaSuccess) {
    return nullptr;
  }
  uint64_t retained_bytes = uint64_t{512} << 20;
  static_cast<void>(
      cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &retained_bytes));
  return pool;
}

cudaError_t allocate(void** data, size_t bytes, int32_t device, cudaStream_t stream) {
  // A graph owns the memory that it allocates, whatever the pool.
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  if (cudaStreamIsCapturing(stream, &capture) == cudaSuccess &&
      capture == cudaStreamCaptureStatusActive) {
    return cudaMallocAsync(data, bytes, stream);
  }
  cudaMemPool_t pool = kept_for(device, create_pool);
  return pool == nullptr ? cudaErrorNotSupported
                         : cudaMallocFromPoolAsync(data, bytes, pool, stream);
}

// While any thread captures a graph in the global mode, allocating or freeing would fail and spoil
// that capture, unless this thread declares that its own work is no part of it.
class RelaxedCapture {
 public:
  RelaxedCapture() { exchange(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { exchange(); }

 private:
  void exchange() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }

  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace

StreamMemory::StreamMemory(size_t bytes, int32_t device, void* stream) : stream_(stream) {
  if (!is_current(device)) {
    CUcontext primary = kept_for(device, retain_primary_context);
    pushed_context_ = primary != nullptr && context_calls().push(primary) == CUDA_SUCCESS;
    if (!pushed_context_) {
      return;
    }
  }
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
  if (pushed_context_) {
    CUcontext ours = nullptr;
    static_cast<void>(context_calls().pop(&ours));
  }
}

}  // namespace deltarule::adapters
