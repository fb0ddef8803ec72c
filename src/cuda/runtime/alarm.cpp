#include "cuda/runtime/alarm.hpp"

#include <array>
#include <atomic>
#include <mutex>

#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/relaxed_capture.hpp"

namespace deltarule::detail::gpu {
namespace {

constexpr size_t kMostDevices = 256;

std::array<std::atomic<Alarm*>, kMostDevices> alarms;

}  // namespace

Status watch_device(int32_t device) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (alarms.at(device) == nullptr) {
    const RelaxedCapture relaxed;
    Alarm* alarm = nullptr;
    DELTARULE_TRY(cuda_status(cudaHostAlloc(&alarm, sizeof(Alarm), cudaHostAllocPortable),
                              "allocating pinned memory"));
    *alarm = {};
    alarms.at(device) = alarm;
  }
  return {};
}

Alarm* alarm_of(int32_t device) { return alarms.at(device); }

Alarm take_alarm(Alarm& alarm) {
  const std::atomic_ref<Alarm> shared(alarm);
  return shared.load().faults == 0 ? Alarm{} : shared.exchange({});
}

}  // namespace deltarule::detail::gpu
