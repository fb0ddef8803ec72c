// What the test and the llama.cpp comparison share.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "ggml-backend.h"

// Loads the back end once, as GGML_BACKEND_PATH would. Null if it refuses.
inline ggml_backend_reg_t loaded_backend() {
  static auto* const registry = ggml_backend_load(BACKEND_PATH);
  return registry;
}

inline uint64_t computed_ops() {
  return reinterpret_cast<uint64_t (*)()>(
      ggml_backend_reg_get_proc_address(loaded_backend(), "ggml_backend_deltarule_op_count"))();
}

inline double relative_error(std::span<const float> values, std::span<const float> expected) {
  double error = 0;
  double size = 0;
  for (size_t index = 0; index < expected.size(); ++index) {
    error += std::pow(values[index] - expected[index], 2);
    size += std::pow(expected[index], 2);
  }
  return std::sqrt(error / size);
}
