// The two functions through which ggml's CUDA back end runs GATED_DELTA_NET. It is compiled as a
// part of that back end, whose own two functions enable.cmake renames.
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <mutex>

#include "../operation.hpp"
#include "deltarule/deltarule.hpp"
#include "gated_delta_net.cuh"
#include "op_count.h"

decltype(ggml_cuda_op_gated_delta_net) own_gated_delta_net;
decltype(ggml_cuda_op_gated_delta_net_fused_cache) own_gated_delta_net_fused_cache;

namespace deltarule::ggml {

static std::atomic<uint64_t> computed_ops = 0;

// ggml's token loop is the faster one below about this many tokens a sequence.
static int64_t fewest_tokens() {
  constexpr int64_t kDefault = 48;
  const char* chosen = std::getenv("GGML_CUDA_DELTARULE_MIN_TOKENS");
  return chosen != nullptr ? std::strtoll(chosen, nullptr, 10) : kDefault;
}

// False if the node is left to ggml, with nothing written.
static bool compute(ggml_backend_cuda_context& backend, const ggml_tensor& node,
                    Snapshots snapshots) {
  const int64_t tokens = node.src[0]->ne[2];
  if (tokens < fewest_tokens() || std::getenv("GGML_CUDA_DISABLE_DELTARULE") != nullptr) {
    return false;
  }
  // `backend.device` may be a virtual device.
  deltarule_context context = cuda_context(ggml_cuda_get_device(), backend.stream());
  const Operation operation(node, snapshots);
  const std::optional<size_t> bytes = operation.plan(context);
  if (!bytes) {
    static std::once_flag warned;
    std::call_once(warned, [&] {
      GGML_LOG_WARN("deltarule: leaving %s to ggml: %s\n", node.name, deltarule_last_error());
    });
    return false;
  }
  // ggml's pool keeps its addresses, so a CUDA graph can hold them.
  ggml_cuda_pool_alloc<char> workspace(backend.pool());
  if (*bytes > 0) {
    context.workspace = workspace.alloc(*bytes);
    context.workspace_bytes = *bytes;
  }
  if (operation.run(context) != DELTARULE_OK) {
    GGML_ABORT("deltarule: %s", deltarule_last_error());  // as for any launch that fails in ggml
  }
  if (computed_ops++ == 0) {
    GGML_LOG_INFO("deltarule: version %s computes GATED_DELTA_NET\n", deltarule_version());
  }
  return true;
}

}  // namespace deltarule::ggml

void ggml_cuda_op_gated_delta_net(ggml_backend_cuda_context& backend, ggml_tensor* node) {
  if (!deltarule::ggml::compute(backend, *node, deltarule::ggml::snapshots_in(*node))) {
    own_gated_delta_net(backend, node);
  }
}

void ggml_cuda_op_gated_delta_net_fused_cache(ggml_backend_cuda_context& backend, ggml_tensor* node,
                                              ggml_cuda_gated_delta_net_fused_cache cache) {
  if (!deltarule::ggml::compute(backend, *node, {cache.data, cache.slot_stride})) {
    own_gated_delta_net_fused_cache(backend, node, cache);
  }
}

uint64_t ggml_cuda_deltarule_op_count() { return deltarule::ggml::computed_ops; }
