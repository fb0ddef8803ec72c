#include "cuda/prefill/fused_sm90/kernel.cuh"

namespace deltarule::detail::gpu::prefill::fused_sm90 {

template Status launch_pass<Bf16With<L2Norm::kAlways>, Variant::kScalar>(const Arguments&, int,
                                                                         const Queue&);

}  // namespace deltarule::detail::gpu::prefill::fused_sm90
