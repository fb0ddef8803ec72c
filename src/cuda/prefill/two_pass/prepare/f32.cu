#include "cuda/prefill/two_pass/prepare/kernel.cuh"

namespace deltarule::detail::sm80 {

template Status launch_prepare<float>(const Problem&, const Workspace&, const gpu::Queue&);

}  // namespace deltarule::detail::sm80
