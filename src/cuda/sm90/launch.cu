#include "cuda/backend.hpp"

namespace deltarule::detail::gpu {

Status launch_sm90(const Problem& /*problem*/, const Sm90Plan& /*plan*/, const Queue& /*queue*/) {
  return {DELTARULE_UNSUPPORTED, "algorithm: the sm90 chunked kernel is not built"};
}

}  // namespace deltarule::detail::gpu
