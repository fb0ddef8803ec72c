// The token loop, which also finishes a chunked sequence.
#pragma once

#include "cpu/state.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

// Runs the tokens after the first `done` from the state `start`, and stores the final state.
void finish_recurrent(const Problem& problem, const Work& work, int64_t done,
                      const StateBlock& start);

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
