// llama.cpp's chunked kernel as a peer of the benchmark. This stands in for the rest of ggml, and
// reports any GPU as an RTX 3090's chip, since ggml enables the kernel only on a few.
#include <cstdio>
#include <cstdlib>

#include "gated-delta-net-mma.cuh"

const ggml_cuda_device_info& ggml_cuda_info() {
  static const ggml_cuda_device_info info = [] {
    ggml_cuda_device_info made{};
    made.devices[0].cc = GGML_CUDA_CC_AMPERE_GA10X;
    made.devices[0].smpbo = 99 * 1024;
    CUDA_CHECK(cudaDeviceGetAttribute(&made.devices[0].nsm, cudaDevAttrMultiProcessorCount, 0));
    return made;
  }();
  return info;
}

void ggml_cuda_set_device(int device) { CUDA_CHECK(cudaSetDevice(device)); }

void ggml_abort(const char* file, int line, const char* message, ...) {
  std::fprintf(stderr, "%s:%d: %s\n", file, line, message);
  std::abort();
}

void ggml_cuda_error(const char* /*statement*/, const char* /*function*/, const char* file,
                     int line, const char* message) {
  ggml_abort(file, line, message);
}

// On device 0. `tensors` are q, k, v, g, beta, the state, the output and the final state: dense
// fp32, with heads of 128. False if ggml's kernel declines the sizes.
extern "C" bool ggml_chunked(float* const* tensors, int64_t sequences, int64_t tokens,
                             int64_t qk_heads, int64_t heads, cudaStream_t stream) {
  constexpr int64_t kDim = 128;
  const ggml_cuda_gdn_mma_args args = {.q = tensors[0],
                                       .k = tensors[1],
                                       .v = tensors[2],
                                       .g = tensors[3],
                                       .beta = tensors[4],
                                       .state = tensors[5],
                                       .dst = tensors[6],
                                       .state_out = tensors[7],
                                       .H = heads,
                                       .H_k = qk_heads,
                                       .n_tokens = tokens,
                                       .n_seqs = sequences,
                                       .rq3 = 1,
                                       .sq1 = kDim,
                                       .sq2 = kDim * qk_heads,
                                       .sq3 = kDim * qk_heads * tokens,
                                       .sv1 = kDim,
                                       .sv2 = kDim * heads,
                                       .sv3 = kDim * heads * tokens,
                                       .sb1 = 1,
                                       .sb2 = heads,
                                       .sb3 = heads * tokens,
                                       .scale = 1.0F / sqrtf(kDim),
                                       .eligible = true};
  return ggml_cuda_gdn_mma_launch(0, args, stream);
}
