#include "cuda/prefill/two_pass/scan/sm90/kernel.cuh"

namespace deltarule::detail::sm80 {

template Status launch_wgmma_scan<Half>(const Problem&, const Workspace&, const gpu::Queue&);

}  // namespace deltarule::detail::sm80
