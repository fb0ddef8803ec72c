// The steps between a checked problem and its launch, shared by every entry point.
#pragma once

#include <cstddef>

#include "api/fault_messages.hpp"
#include "api/regions.hpp"
#include "cuda/backend.hpp"
#include "cuda/runtime/alarm.hpp"
#include "cuda/runtime/device.hpp"

namespace deltarule::detail {

// The GPU that `context` names. Refuses in a build without CUDA.
Status select_chip(const deltarule_context& context, Chip& chip);

// What a caller must bring, at any alignment, for kernels that need `aligned_bytes`.
constexpr size_t padded_workspace(size_t aligned_bytes) {
  return aligned_bytes == 0 ? 0 : aligned_bytes + kWorkspaceAlignment;
}

// Checks the workspace's size, and that it shares no memory with a tensor.
Status check_workspace(const deltarule_context& context, size_t aligned_bytes,
                       const Regions& regions);

// Checks the workspace, where each pointer lies and the device's alarm. Then calls
// `launch(problem, queue)` with the device current. Pass a generic lambda, so that a build without
// CUDA never refers to the kernels.
template <typename Launch>
Status run_on_gpu(Problem problem, const deltarule_context& context, const Chip& chip,
                  size_t aligned_bytes, const Regions& regions, const Launch& launch) {
  DELTARULE_TRY(check_workspace(context, aligned_bytes, regions));
  if constexpr (gpu::kHasCuda) {
    gpu::DeviceScope scope;
    DELTARULE_TRY(scope.enter(context.device_index));
    for (const Region& region : regions.known_places ? std::span<const Region>() : regions.all()) {
      DELTARULE_TRY(gpu::check_pointer(region.name, region.tensor->data, context.device_index,
                                       context.stream));
    }
    gpu::Queue queue{.stream = context.stream, .workspace = nullptr, .chip = chip};
    if (aligned_bytes != 0) {
      DELTARULE_TRY(gpu::check_pointer("context.workspace", context.workspace, context.device_index,
                                       context.stream));
      const size_t skipped = -reinterpret_cast<uintptr_t>(context.workspace) % kWorkspaceAlignment;
      queue.workspace = static_cast<std::byte*>(context.workspace) + skipped;
    }
    problem.alarm = gpu::alarm_of(context.device_index);
    if (const Alarm alarm = problem.alarm != nullptr ? gpu::take_alarm(*problem.alarm) : Alarm{};
        alarm.faults != 0) {
      return describe_alarm(alarm);
    }
    return launch(problem, queue);
  } else {
    Chip none;
    return select_chip(context, none);
  }
}

}  // namespace deltarule::detail
