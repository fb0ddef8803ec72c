// The gradients of weights, from the parts that blocks or rounds have left in the workspace.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "core/problem.hpp"
#include "core/status.hpp"
#include "cuda/runtime/queue.hpp"

namespace deltarule::detail::gpu::backward {

struct PartSum {
  const float* parts = nullptr;  // [term, column, channel]
  int64_t terms = 0;
  int64_t term_stride = 0;
  int32_t channels = 0;
  ChannelView target;  // absent if it is not wanted
};

// Up to five sums, each in a fixed order. A fault that is not reported in `faults` makes them NaN.
Status launch_sum_parts(const Problem& problem, std::initializer_list<PartSum> sums,
                        const Queue& queue);

}  // namespace deltarule::detail::gpu::backward
