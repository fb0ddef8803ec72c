#pragma once

#include <cuda_runtime_api.h>

namespace deltarule::detail::gpu {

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

}  // namespace deltarule::detail::gpu
