// Puts a fault in index data into words that name the argument and the entry.
#pragma once

#include <cstdint>

#include "core/problem.hpp"
#include "core/status.hpp"

namespace deltarule::detail {

// For the lowest bit of `faults`. The problem's index tensors lie on the host.
Status describe_fault(const Problem& problem, int64_t sequence, uint32_t faults);
// For a fault that a GPU met in an earlier call.
Status describe_alarm(const Alarm& alarm);

}  // namespace deltarule::detail
