#pragma once

#include <nanobind/nanobind.h>

namespace deltarule::python {

void bind_backward(nanobind::module_& module);

}  // namespace deltarule::python
