// ggml's GATED_DELTA_NET as calls of deltarule_forward, on either device. ggml's CUDA back end
// includes this as C++17.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "deltarule/deltarule.h"
#include "ggml.h"

namespace deltarule::ggml {

// Where a node's states go: the final one at `data`, and each earlier one `stride` floats later.
struct Snapshots {
  float* data;
  int64_t stride;
};

// The end of the node's own result.
Snapshots snapshots_in(const ggml_tensor& node);

class Operation {
 public:
  Operation(const ggml_tensor& node, Snapshots snapshots);

  // The bytes of workspace that it needs. None if we leave the node to ggml's own kernel, and then
  // deltarule_last_error() says why.
  [[nodiscard]] std::optional<size_t> plan(const deltarule_context& context) const;

  // Only once it has a plan.
  [[nodiscard]] deltarule_status run(const deltarule_context& context) const;

 private:
  std::array<deltarule_args, 2> calls_;
  size_t count_ = 0;
};

}  // namespace deltarule::ggml
