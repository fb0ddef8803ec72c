// The log decays that the chunked kernels take. A chunk with any other goes token by token.
#pragma once

namespace deltarule::detail::gpu {

// The logarithm of a decay that was rounded up from 1 lies this far above zero.
inline constexpr float kLargestChunkedGate = 0x1p-22F;

}  // namespace deltarule::detail::gpu
