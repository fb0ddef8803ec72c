// Turns us on and off in a CUDA back end that was built with cuda/enable.cmake.
#pragma once

#include <cstdlib>

#include "../cuda/op_count.h"

// A back end replays the CUDA graphs that it has captured, so each setting needs its own.
inline void use_deltarule(bool on) {
  constexpr const char* kName = "GGML_CUDA_DISABLE_DELTARULE";
  static_cast<void>(on ? unsetenv(kName) : setenv(kName, "1", 1));  // NOLINT(concurrency-mt-unsafe)
}
