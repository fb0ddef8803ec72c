// A barrier to the optimiser.
#pragma once

namespace deltarule::detail::gpu::ptx {

// The same value, of unknown origin. Addresses derived from it cannot be hoisted out of a rarely
// repeated loop, where they would hold registers throughout.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace deltarule::detail::gpu::ptx
