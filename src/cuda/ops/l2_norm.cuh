// The fused L2 norm of q and k: x / sqrt(x . x + epsilon). `squares` is x . x.
#pragma once

#include "core/problem.hpp"
#include "cuda/ptx/math.cuh"

namespace deltarule::detail::gpu {

__device__ __forceinline__ float squared_norm(float squares) {
  return squares + static_cast<float>(kL2NormEpsilon);
}

__device__ __forceinline__ float inverse_norm(float squares) {
  return ptx::rsqrt(squared_norm(squares));
}

// What a row is multiplied by, whether or not the call asks for the norm.
__device__ __forceinline__ float l2_factor(const Problem& problem, float squares) {
  return problem.l2_norm ? inverse_norm(squares) : 1.0F;
}

}  // namespace deltarule::detail::gpu
