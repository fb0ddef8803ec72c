/* What libggml-cuda exports when it is built with enable.cmake. */
#ifndef DELTARULE_GGML_CUDA_OP_COUNT_H
#define DELTARULE_GGML_CUDA_OP_COUNT_H

#include "deltarule/deltarule.h"

#ifdef __cplusplus
extern "C" {
#endif

/* How many ops have reached deltarule. The replays of a CUDA graph do not count. */
DELTARULE_API uint64_t ggml_cuda_deltarule_op_count(void);

#ifdef __cplusplus
}
#endif

#endif
