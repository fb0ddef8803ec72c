// ggml's GATED_DELTA_NET as a call of deltarule_forward.
#pragma once

#include <cstdint>
#include <vector>

#include "deltarule/deltarule.h"
#include "ggml.h"

namespace deltarule::ggml {

// Whether we compute this node. What we decline stays with ggml's own kernel.
bool supports(const ggml_tensor& node);

class Runner {
 public:
  deltarule_status run(const ggml_tensor& node, int threads);

 private:
  void ask_for_snapshots(const ggml_tensor& node, deltarule_args& args);

  // Kept from call to call, so that decoding allocates nothing.
  std::vector<int64_t> snapshot_positions_;
  std::vector<int64_t> snapshot_slots_;
};

}  // namespace deltarule::ggml
