// The CPU kernels' entry points.
#pragma once

#include "core/problem.hpp"
#include "core/status.hpp"

namespace deltarule::detail::cpu {

struct Choice {
  deltarule_algorithm algorithm = DELTARULE_ALGORITHM_RECURRENT;
  deltarule_isa isa = DELTARULE_ISA_BASELINE;
  const char* name = "";
};

bool supports(deltarule_isa isa);
Status choose(const Problem& problem, deltarule_algorithm algorithm, deltarule_isa isa,
              Choice& choice);
Status forward(const Problem& problem, const Choice& choice, const deltarule_context& context);

}  // namespace deltarule::detail::cpu
