// One token of the recurrence, on a block of the state in either layout.
#pragma once

#include "cpu/state.hpp"
#include "cpu/tokens.hpp"

namespace deltarule::detail::cpu::DELTARULE_CPU_ISA {

struct Step {
  const Token* token = nullptr;
  const float* value = nullptr;  // the token's, from the block's first column on
  float* output = nullptr;
  float* update = nullptr;  // receives u, unless null
  int keys = 0;             // keys and columns are multiples of kPadding
  int columns = 0;
  float state_limit = 0;
  StateBlock source;  // source and target have one type and layout, and may be the same
  StateBlock target;
};

void take_step(const Step& step);

// A step between its two passes. The rows hold one factor or one sum for each channel.
struct OpenStep {
  Step step;
  alignas(kCacheLine) float erase[kRowFloats];  // decay * erase: they read the undecayed state
  alignas(kCacheLine) float query[kRowFloats];  // decay * query
  alignas(kCacheLine) float update[kRowFloats];
};

// Finds the output of `opening` while it writes the state of `closing`, which the call before has
// opened. Either may be null. The two differ only in their data and their columns.
void overlap_steps(const OpenStep* closing, OpenStep* opening);

}  // namespace deltarule::detail::cpu::DELTARULE_CPU_ISA
