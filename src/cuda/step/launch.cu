#include "cuda/backend.hpp"

namespace deltarule::detail::gpu {

Status launch_step(const Problem& /*problem*/, const Queue& /*queue*/) {
  return {DELTARULE_UNSUPPORTED, "algorithm: the recurrent GPU kernel is not built"};
}

}  // namespace deltarule::detail::gpu
