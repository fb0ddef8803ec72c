// Reads the keywords of `deltarule.Options` into the C ABI's structs.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "call.hpp"
#include "deltarule/serving.h"

namespace deltarule::python {

// A call's structs. `args` points to the others once a keyword needs them.
struct Arguments {
  // `inputs` is (q, k, v, g, beta, w). None stands for a default. The context's options go to
  // `call`.
  Arguments(Call& owner, const nb::tuple& inputs, const nb::dict& options);
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;

  template <typename Struct>
  Struct& part();

  Call& call;
  deltarule_args args{};
  deltarule_drafts drafts;
  deltarule_layer layer;
};

nb::list keyword_names();
int32_t read_state_layout(nb::handle value);
int32_t read_isa(nb::handle value);

inline int32_t device_of_isa(int32_t isa) {
  return isa >= DELTARULE_ISA_SM80 ? DELTARULE_CUDA : DELTARULE_CPU;
}

}  // namespace deltarule::python
