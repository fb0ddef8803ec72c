// Whether the two-pass prefill cuts its sequences, and with which scans.
#pragma once

#include "plan/chip.hpp"
#include "plan/prefill_two_pass.hpp"

namespace deltarule::detail::gpu::prefill::two_pass {

bool suits_cuts(const Problem& problem);
void plan_cuts(const Problem& problem, const Chip& chip, Plan& plan);

}  // namespace deltarule::detail::gpu::prefill::two_pass
