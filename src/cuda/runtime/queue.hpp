// Where a call's kernels run.
#pragma once

#include "plan/chip.hpp"

namespace deltarule::detail::gpu {

// Whether the build holds the kernels for Hopper alone. Testing it first leaves no reference to
// them.
inline constexpr bool kHasSm90 = DELTARULE_WITH_SM90 != 0;

struct Queue {
  void* stream = nullptr;     // cudaStream_t
  void* workspace = nullptr;  // aligned to kWorkspaceAlignment; arbitrary contents
  Chip chip;
  deltarule_trace trace = {};
};

}  // namespace deltarule::detail::gpu
