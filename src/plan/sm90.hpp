#pragma once

#include <cstddef>

#include "core/problem.hpp"

namespace deltarule::detail {

struct Chip;

struct Sm90Plan {
  size_t workspace_bytes = 0;
};

bool sm90_accepts(const Problem& problem, const Chip& chip);
Sm90Plan plan_sm90(const Problem& problem, const Chip& chip);

}  // namespace deltarule::detail
