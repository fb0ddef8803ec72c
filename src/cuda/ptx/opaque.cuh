// A barrier to the optimiser.
#pragma once

namespace deltarule::detail::gpu::ptx {

// The same value, of unknown origin. Addresses derived from it cannot be hoisted out of a rarely
// repeated loop, where they would hold registers throughout.
__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The same for an address in global memory. One that steps through a loop is otherwise multiplied
// out anew at each use.
template <typename Element>
__device__ __forceinline__ Element* opaque(Element* address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

}  // namespace deltarule::detail::gpu::ptx
