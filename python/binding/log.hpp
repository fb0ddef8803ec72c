// The log's entry points.
#pragma once

#include <nanobind/nanobind.h>

namespace deltarule::python {

void bind_log(nanobind::module_& module);

}  // namespace deltarule::python
