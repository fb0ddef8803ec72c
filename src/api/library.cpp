// What this build is, what it can run, and what it watches.
#include "api/boundary.hpp"
#include "api/gpu_call.hpp"
#include "cpu/backend.hpp"

#define DELTARULE_JOIN(major, minor, patch) #major "." #minor "." #patch
#define DELTARULE_VERSION_TEXT(major, minor, patch) DELTARULE_JOIN(major, minor, patch)

namespace deltarule::detail {
namespace {

bool supports(const deltarule_context& asked) {
  deltarule_context context;
  if (!read_context(&asked, context).ok()) {
    return false;
  }
  if (context.device == DELTARULE_CPU) {
    return context.isa == DELTARULE_ISA_BEST ||
           cpu::supports(static_cast<deltarule_isa>(context.isa));
  }
  Chip chip;
  return select_chip(context, chip).ok() &&
         (context.isa != DELTARULE_ISA_SM90 || chip.capability == 90);
}

Status watch_faults(int32_t device_index) {
  deltarule_context context{};
  context.device = DELTARULE_CUDA;
  context.device_index = device_index;
  Chip chip;
  DELTARULE_TRY(select_chip(context, chip));
  if constexpr (gpu::kHasCuda) {
    gpu::DeviceScope scope;
    DELTARULE_TRY(scope.enter(device_index));
    DELTARULE_TRY(gpu::watch_device(device_index));
  }
  return {};
}

}  // namespace
}  // namespace deltarule::detail

const char* deltarule_version(void) {
  return DELTARULE_VERSION_TEXT(DELTARULE_VERSION_MAJOR, DELTARULE_VERSION_MINOR,
                                DELTARULE_VERSION_PATCH);
}

int32_t deltarule_supports(int32_t device, int32_t device_index, int32_t isa) {
  deltarule_context context{};
  context.struct_size = sizeof(context);
  context.device = device;
  context.device_index = device_index;
  context.isa = isa;
  bool supported = false;
  deltarule::detail::at_boundary([&] {
    supported = deltarule::detail::supports(context);
    return deltarule::detail::Status{};
  });
  return supported ? 1 : 0;
}

deltarule_status deltarule_watch_faults(int32_t device_index) {
  return deltarule::detail::at_boundary(
      [&] { return deltarule::detail::watch_faults(device_index); });
}
