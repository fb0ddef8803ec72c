// The oracle for gradients: the float64 token loop, run backwards by the chain rule.
#pragma once

#include "core/gradients.hpp"
#include "core/problem.hpp"
#include "core/status.hpp"

namespace deltarule::detail::reference {

Status backward(const Problem& problem, const Gradients& gradients);

}  // namespace deltarule::detail::reference
