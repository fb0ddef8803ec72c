#pragma once

#include <cstddef>

#include "core/problem.hpp"

namespace deltarule::detail {

struct Chip;

struct Sm80Plan {
  size_t workspace_bytes = 0;
};

bool sm80_accepts(const Problem& problem, const Chip& chip);
Sm80Plan plan_sm80(const Problem& problem, const Chip& chip);

}  // namespace deltarule::detail
