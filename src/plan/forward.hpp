// Plans a whole forward call on a GPU: which stages run around the recurrence, and their workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/stages.hpp"
#include "plan/plan.hpp"

namespace deltarule::detail {

// Of a block of the screen, which can clear as many sequences at a glance.
inline constexpr int kScreeningThreads = 256;

// The kernel for the sequences that no prefill takes.
enum class DecodeKernel : uint8_t { kNone, kStrips, kDirect, kDirectLayer, kHeads };

struct ForwardPlan {
  bool screens = false;      // a kernel screens the indices first; otherwise each block does
  bool flushes_log = false;  // for the sequences that the head kernel leaves
  bool convolves = false;    // in a kernel before the recurrence
  bool normalises = false;   // in a kernel after it
  Convolved convolved;
  Saves saves;
  CudaPlan recurrence;
  DecodeKernel decode = DecodeKernel::kNone;
  // Offsets into the workspace, which starts with the screen's table.
  size_t convolved_at = 0;
  size_t value_filters_at = 0;  // these two as in FusedLayer
  size_t value_histories_at = 0;
  size_t gates_at = 0;
  size_t recurrence_at = 0;
  size_t workspace_bytes = 0;
};

// Of the table of screened sequences, with room to align what follows.
size_t screen_bytes(const Problem& problem);

Status plan_forward(const Problem& problem, const Chip& chip, deltarule_algorithm algorithm,
                    ForwardPlan& plan);

bool is_chunked(const ForwardPlan& plan);
// The Hopper prefill's scheduler is the call's first kernel, and does the screen's work too.
bool scheduler_screens(const Problem& problem, const ForwardPlan& plan);
// The length up to which the decode kernel takes sequences.
int64_t longest_decode(const ForwardPlan& plan);
const char* kernel_name(const ForwardPlan& plan);

}  // namespace deltarule::detail
