// In a file of its own, so that the fuzzer can link its imaginary GPUs in its place.
#include "api/gpu_call.hpp"

namespace deltarule::detail {

Status select_chip(const deltarule_context& context, Chip& chip) {
  if constexpr (gpu::kHasCuda) {
    DELTARULE_TRY(gpu::find_chip(context.device_index, chip));
    chip = limited(chip, context);
    return {};
  } else {
    return {DELTARULE_UNSUPPORTED,
            "context.device: expected the CPU, since this build was made without nvcc, got CUDA"};
  }
}

}  // namespace deltarule::detail
