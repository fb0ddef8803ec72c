// The oracle: a token loop in float64, which every kernel is tested against.
#pragma once

#include "core/problem.hpp"
#include "core/status.hpp"

namespace deltarule::detail::reference {

Status forward(const Problem& problem, const deltarule_context& context);

}  // namespace deltarule::detail::reference
