// deltarule._native: the C ABI's entry points on Python arrays.
#include <nanobind/nanobind.h>

#include <cstdint>

#include "arguments.hpp"
#include "backward.hpp"
#include "call.hpp"
#include "deltarule/deltarule.h"
#include "scalars.hpp"
#include "serving.hpp"

namespace deltarule::python {
namespace {

deltarule_plan make_plan(Call& call, const deltarule_args& args) {
  deltarule_plan plan{};
  plan.struct_size = sizeof(plan);
  Call::raise_unless_ok(deltarule_plan_forward(&args, &call.context(), &plan));
  return plan;
}

void forward(const nb::tuple& inputs, const nb::dict& options) {
  Call call;
  const deltarule_args args = read_arguments(call, inputs, options);
  call.reserve_workspace(make_plan(call, args).workspace_bytes);
  call.run([&](const deltarule_context* context) { return deltarule_forward(&args, context); });
}

nb::tuple plan_forward(const nb::tuple& inputs, const nb::dict& options) {
  Call call;
  const deltarule_plan plan = make_plan(call, read_arguments(call, inputs, options));
  return nb::make_tuple(plan.kernel, plan.algorithm, plan.workspace_bytes);
}

bool supports(nb::handle isa, nb::handle device_index) {
  const int32_t wanted = read_isa(isa, "isa");
  const int32_t index = read_int32(device_index, "device_index");
  return deltarule_supports(device_of_isa(wanted), index, wanted) != 0;
}

}  // namespace

NB_MODULE(_native, module) {
  module.def("forward", forward);
  module.def("plan_forward", plan_forward);
  bind_serving(module);
  bind_backward(module);
  module.def("supports", supports);
  module.def("version", deltarule_version);
}

}  // namespace deltarule::python
