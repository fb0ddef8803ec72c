// The CPU serving kernels' entry points. `isa` is one that cpu::choose has returned.
#pragma once

#include "core/problem.hpp"

namespace deltarule::detail::cpu {

// Brings the slots that the sequences read up to date, and empties the logs of those they write.
void flush_log(const Problem& problem, deltarule_isa isa, const deltarule_context& context);
// The recurrence with its drafts. It leaves out sequences that are too long for their log.
void run_drafts(const Problem& problem, deltarule_isa isa, const deltarule_context& context);
// Writes the results to the q, k and v of `convolved`.
void run_convolution(const Problem& problem, const Problem& convolved, deltarule_isa isa,
                     const deltarule_context& context);
// Normalises and gates `out` in place.
void run_gated_norm(const Problem& problem, deltarule_isa isa, const deltarule_context& context);

}  // namespace deltarule::detail::cpu
