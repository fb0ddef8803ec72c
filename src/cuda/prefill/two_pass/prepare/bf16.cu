#include "cuda/prefill/two_pass/prepare/kernel.cuh"

namespace deltarule::detail::gpu::prefill::two_pass {

template Status launch_prepare<Bf16>(const Problem&, const Workspace&, const Queue&);

}  // namespace deltarule::detail::gpu::prefill::two_pass
