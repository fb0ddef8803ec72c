// A word of host memory for each watched device, in which kernels leave a fault for the next call.
#pragma once

#include <cstdint>

#include "core/faults.hpp"
#include "core/status.hpp"

namespace deltarule::detail::gpu {

// `device` is current. Its alarm lasts as long as the process.
Status watch_device(int32_t device);
// Null unless the device is watched.
Alarm* alarm_of(int32_t device);
// Clears the alarm. No faults if it was not raised.
Alarm take_alarm(Alarm& alarm);

}  // namespace deltarule::detail::gpu
