/* makepad's gated delta net kernel, under its own symbol. Link deltarule::makepad. */
#ifndef DELTARULE_MAKEPAD_H
#define DELTARULE_MAKEPAD_H

#include <cuda_runtime_api.h>

#include "deltarule/deltarule.h"

#ifdef __cplusplus
extern "C" {
#endif

/* deltarule_makepad_gated_delta_net_f32() of drop_ins.h, on the current device. After an error,
 * deltarule_last_error() has the reason. */
DELTARULE_API cudaError_t makepad_cuda_gated_delta_net_f32(
    const float* q, const float* k, const float* v, const float* g, const float* beta,
    const float* state, float* dst, uint32_t sv, uint32_t h, uint32_t n_tokens, uint32_t n_seqs,
    uint32_t sq1, uint32_t sq2, uint32_t sq3, uint32_t sv1, uint32_t sv2, uint32_t sv3,
    uint32_t sb1, uint32_t sb2, uint32_t sb3, uint32_t neqk1, uint32_t rq3, uint32_t kda,
    cudaStream_t stream);

#ifdef __cplusplus
}
#endif

#endif
