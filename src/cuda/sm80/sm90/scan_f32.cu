#include "cuda/sm80/sm90/scan.cuh"

namespace deltarule::detail::sm80 {

template Status launch_wgmma_scan<float>(const Problem&, const Workspace&, const gpu::Queue&);

}  // namespace deltarule::detail::sm80
