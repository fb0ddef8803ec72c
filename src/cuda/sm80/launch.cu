#include "cuda/backend.hpp"

namespace deltarule::detail::gpu {

Status launch_sm80(const Problem& /*problem*/, const Sm80Plan& /*plan*/, const Queue& /*queue*/) {
  return {DELTARULE_UNSUPPORTED, "algorithm: the sm80 chunked kernel is not built"};
}

}  // namespace deltarule::detail::gpu
