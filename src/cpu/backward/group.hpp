// The backward's unit of work: one sequence's value heads that share a q/k head. One thread takes
// all of them, so that their sums have a fixed order.
#pragma once

#include "core/gradients.hpp"
#include "cpu/work.hpp"

namespace deltarule::detail::cpu {

struct Group {
  int64_t sequence_index = 0;
  Sequence sequence;
  int32_t qk_head = 0;
  // This sequence's [HV, K] terms of the parameters' gradients, or null. They start as zeros.
  double* d_a_log = nullptr;
  double* d_dt_bias = nullptr;
};

// `scratch` starts on a cache line, holds group_scratch_bytes, and is zero before its first use.
DELTARULE_CPU_DECLARE(void run_group(const Problem& problem, const Gradients& gradients,
                                     const Group& group, void* scratch))
DELTARULE_CPU_DECLARE(size_t group_scratch_bytes(const Problem& problem, int64_t longest))

}  // namespace deltarule::detail::cpu
