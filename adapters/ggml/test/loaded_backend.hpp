// What the test and the llama.cpp comparison share.
#pragma once

#include <cstdint>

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
