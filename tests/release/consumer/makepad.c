/* Declares the function as makepad's own bindings do, without CUDA's headers. */
#include <stddef.h>
#include <stdint.h>

int makepad_cuda_gated_delta_net_f32(const float*, const float*, const float*, const float*,
                                     const float*, const float*, float*, uint32_t, uint32_t,
                                     uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t,
                                     uint32_t, uint32_t, uint32_t, uint32_t, uint32_t, uint32_t,
                                     uint32_t, uint32_t, void*);

/* An empty call succeeds on any machine. */
int main(void) {
  return makepad_cuda_gated_delta_net_f32(NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0, 0, 0, 0, 0,
                                          0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 0, NULL);
}
