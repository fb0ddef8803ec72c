// Device memory that is allocated and freed in a stream's order. Only a build with CUDA defines it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace deltarule::adapters {

// `device` is current for as long as this lives. A context that is current on it already stays so.
class StreamMemory {
 public:
  StreamMemory(size_t bytes, int32_t device, void* stream);
  StreamMemory(const StreamMemory&) = delete;
  StreamMemory& operator=(const StreamMemory&) = delete;
  ~StreamMemory();

  // Null if the device is full or has no memory pools.
  [[nodiscard]] void* data() const { return data_; }

 private:
  void* data_ = nullptr;
  void* stream_;
  bool pushed_context_ = false;
};

}  // namespace deltarule::adapters
