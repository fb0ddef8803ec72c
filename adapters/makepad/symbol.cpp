// The one function of deltarule::makepad.
#include "../common/drop_in.hpp"
#include "deltarule/drop_ins.h"
#include "deltarule/makepad.h"

cudaError_t makepad_cuda_gated_delta_net_f32(const float* q, const float* k, const float* v,
                                             const float* g, const float* beta, const float* state,
                                             float* dst, uint32_t sv, uint32_t h, uint32_t n_tokens,
                                             uint32_t n_seqs, uint32_t sq1, uint32_t sq2,
                                             uint32_t sq3, uint32_t sv1, uint32_t sv2, uint32_t sv3,
                                             uint32_t sb1, uint32_t sb2, uint32_t sb3,
                                             uint32_t neqk1, uint32_t rq3, uint32_t kda,
                                             cudaStream_t stream) {
  const deltarule_context context = deltarule::adapters::current_gpu(stream);
  switch (deltarule_makepad_gated_delta_net_f32(&context, q, k, v, g, beta, state, dst, sv, h,
                                                n_tokens, n_seqs, sq1, sq2, sq3, sv1, sv2, sv3, sb1,
                                                sb2, sb3, neqk1, rq3, kda)) {
    case DELTARULE_OK:
      return cudaSuccess;
    case DELTARULE_UNSUPPORTED:
      return cudaErrorNotSupported;
    case DELTARULE_OUT_OF_MEMORY:
      return cudaErrorMemoryAllocation;
    case DELTARULE_DEVICE_ERROR:
      return cudaErrorUnknown;
    default:
      return cudaErrorInvalidValue;
  }
}
