// Plans a whole forward call on a GPU: which stages run around the recurrence, and their workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plan/plan.hpp"

namespace deltarule::detail {

struct ForwardPlan {
  bool screens = false;      // a kernel screens the indices first; otherwise each block does
  bool flushes_log = false;  // for the sequences that `recurrence` takes
  bool runs_heads = false;   // the head kernel takes the sequences that `recurrence` leaves
  bool fuses_layer = false;  // and the layer too
  CudaPlan recurrence;
  // Offsets into the workspace, which starts with the screen's table.
  size_t convolved_at = 0;
  size_t recurrence_at = 0;
  size_t workspace_bytes = 0;
};

// Of the table of screened sequences, with room to align what follows.
size_t screen_bytes(const Problem& problem);

Status plan_forward(const Problem& problem, const Chip& chip, deltarule_algorithm algorithm,
                    deltarule_isa isa, ForwardPlan& plan);

bool is_chunked(const ForwardPlan& plan);
const char* kernel_name(const ForwardPlan& plan);

}  // namespace deltarule::detail
