// Loops that reach the machine's limits, with the widest vectors that `context.isa` allows.
#pragma once

#include <span>

#include "deltarule/deltarule.h"

namespace deltarule::bench {

// Runs independent multiply-adds on every thread, and returns how many operations that was.
double multiply_add_burst(const deltarule_context& context);

// Reads and writes each float once. The count is a multiple of 16.
void sweep_in_place(const deltarule_context& context, std::span<float> floats);

}  // namespace deltarule::bench
