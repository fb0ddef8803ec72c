// Plans the GPU kernel that gives a whole head to one block: logs and trees.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/drafts.hpp"
#include "core/problem.hpp"
#include "core/record.hpp"
#include "plan/chip.hpp"
#include "plan/decode.hpp"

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
  Indices indices = Indices::kAny;
  int32_t warps = 0;
  int32_t staged_tokens = 0;  // the records that shared memory has room for
  // Offsets into shared memory, in floats. The log comes first.
  int32_t task_at = 0;
  int32_t tokens_at = 0;
  int32_t lineages_at = 0;
  int32_t shelf_at = 0;
  size_t shared_bytes = 0;
};

HeadPlan plan_heads(const Problem& problem, const Chip& chip);

}  // namespace deltarule::detail
