#include "cuda/prefill/fused_sm90/kernel.cuh"

namespace deltarule::detail::sm90 {

template Status launch_pass<Bf16, Variant::kChannelDecay>(const Arguments&, int, const gpu::Queue&);

}  // namespace deltarule::detail::sm90
