// Fills deltarule_args from the arguments of `deltarule.gated_delta_rule`.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "call.hpp"
#include "deltarule/deltarule.h"

namespace deltarule::python {

// `inputs` is (q, k, v, g, beta, w). `options` holds keywords of `deltarule.Options`; None stands
// for the default. Options of the context go to `call`.
deltarule_args read_arguments(Call& call, const nb::tuple& inputs, const nb::dict& options);

int32_t read_state_layout(nb::handle value);
int32_t read_isa(nb::handle value, const char* name);

inline int32_t device_of_isa(int32_t isa) {
  return isa >= DELTARULE_ISA_SM80 ? DELTARULE_CUDA : DELTARULE_CPU;
}

}  // namespace deltarule::python
