#include "cuda/prefill/two_pass/scan/sm80/kernel.cuh"

namespace deltarule::detail::sm80 {

template Status launch_scan<Bf16>(const Problem&, const Workspace&, const gpu::Queue&);

}  // namespace deltarule::detail::sm80
