// Lets the tests watch every GPU call of the process, and give it another chip's shared memory.
#pragma once

#include <nanobind/nanobind.h>

#include "deltarule/deltarule.h"

namespace deltarule::python {

void attach_probe(deltarule_context& context);
void bind_probe(nanobind::module_& module);

}  // namespace deltarule::python
