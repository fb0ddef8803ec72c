// Plans the GPU kernel that gives a whole head to one block: logs, trees and the fused layer.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/drafts.hpp"
#include "core/problem.hpp"
#include "core/record.hpp"
#include "plan/plan.hpp"
#include "plan/step.hpp"

namespace deltarule::detail {

// What one block works on.
struct HeadTask {
  Sequence sequence;
  LogStep log;  // once the log's header has arrived
  int32_t head = 0;
  int32_t key_head = 0;
  int32_t accepted = 0;
};

struct HeadPlan {
  TileShape tile;
  RecordLayout record;
  Prefetch prefetch;
  int32_t warps = 0;
  int32_t staged_tokens = 0;  // the records that shared memory has room for
  // Value heads that share a q/k head share its convolution state, which none may write until all
  // have read it. They form a cluster, or else a second kernel writes that state.
  int32_t cluster_heads = 1;
  bool stores_history = true;
  // Offsets into shared memory, in floats. The log comes first.
  int32_t task_at = 0;
  int32_t tokens_at = 0;
  int32_t outputs_at = 0;
  int32_t lineages_at = 0;
  int32_t histories_at = 0;
  int32_t shelf_at = 0;
  size_t shared_bytes = 0;
};

// The convolved inputs are few enough to keep in fp32, and the call allows it.
bool has_short_layer(const Problem& problem);
// That kernel can run the layer too, in one launch.
bool can_fuse_layer(const Problem& problem, const Chip& chip);
// For a problem with a log or a tree, or one whose layer can be fused.
HeadPlan plan_heads(const Problem& problem, const Chip& chip);

}  // namespace deltarule::detail
