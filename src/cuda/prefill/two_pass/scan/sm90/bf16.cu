#include "cuda/prefill/two_pass/scan/sm90/kernel.cuh"

namespace deltarule::detail::gpu::prefill::two_pass::sm90 {

template Status launch_scan<Bf16>(const Problem&, const Workspace&, const Queue&);

}  // namespace deltarule::detail::gpu::prefill::two_pass::sm90
