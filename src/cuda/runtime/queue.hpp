// Where a call's kernels run.
#pragma once

#include "plan/plan.hpp"

namespace deltarule::detail::gpu {

struct Queue {
  void* stream = nullptr;     // cudaStream_t
  void* workspace = nullptr;  // aligned to kWorkspaceAlignment; arbitrary contents
  Chip chip;
};

}  // namespace deltarule::detail::gpu
