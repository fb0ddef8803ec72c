#include "cuda/sm80/prepare.cuh"

namespace deltarule::detail::sm80 {

template Status launch_prepare<Bf16>(const Problem&, const Workspace&, const gpu::Queue&);

}  // namespace deltarule::detail::sm80
