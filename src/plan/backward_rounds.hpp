// The backward keeps records of whole chunks, however short a sequence is. So that its workspace
// follows the tokens, a batch of many short sequences goes through it a few at a time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plan/backward.hpp"

namespace deltarule::detail::gpu::backward {

struct Rounds {
  int64_t count = 1;
  int64_t sequences = 0;  // in each but the last
  // With several rounds, the gradients of a_log and then of dt_bias, as [round, head, channel].
  float* parameter_parts[2] = {};
  void* passes = nullptr;  // the workspace of make_plan
  const char* kernel = "";
  size_t workspace_bytes = 0;
};

// One round, as a call of its own.
struct Round {
  Problem problem;
  Gradients gradients;
};

// Of one head of a_log's or dt_bias's gradient.
int32_t parameter_channels(const Problem& problem, const ParameterView& gradient);

// `workspace` may be null if only the sizes are wanted.
Status plan_rounds(const Problem& problem, const Gradients& gradients, const Chip& chip,
                   void* workspace, Rounds& rounds);

Round round_of(const Problem& problem, const Gradients& gradients, const Rounds& rounds,
               int64_t number);

}  // namespace deltarule::detail::gpu::backward
