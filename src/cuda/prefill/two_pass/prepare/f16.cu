#include "cuda/prefill/two_pass/prepare/kernel.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

template Status launch_prepare<Half>(const Problem&, const Workspace&, const Queue&);

}  // namespace deltarule::detail::gpu::prefill::two_pass
