// deltarule._native: the C ABI's entry points on Python arrays.
#include <nanobind/nanobind.h>

#include <cstdint>

#include "backward.hpp"
#include "call.hpp"
#include "deltarule/deltarule.h"
#include "keywords.hpp"
#include "log.hpp"
#include "scalars.hpp"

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
  const Arguments arguments(call, inputs, options);
  const deltarule_args& args = arguments.args;
  call.check_lists(args.faults, [&] { return deltarule_check_indices(&args); });
  const auto entry = [&](const deltarule_context* context) {
    return deltarule_forward(&args, context);
  };
  // A decode step needs no workspace, and is too short to be checked twice. A refusal writes
  // nothing.
  const deltarule_status status = call.attempt(entry);
  if (status != DELTARULE_INVALID_VALUE) {
    Call::raise_unless_ok(status);
    return;
  }
  call.reserve_workspace(make_plan(call, args).workspace_bytes);
  call.run(entry);
}

// In Python this loop would take a tenth of a decode call's time.
bool any_requires_grad(const nb::type_object& tensor_type, const nb::tuple& inputs,
                       const nb::dict& options) {
  static const nb::handle kName = PyUnicode_InternFromString("requires_grad");
  const auto requires_grad = [&](nb::handle value) {
    return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr())) &&
           nb::getattr(value, kName).is(Py_True);
  };
  bool found = false;
  for (const nb::handle input : inputs) {
    found = found || requires_grad(input);
  }
  for (const auto [keyword, value] : options) {
    found = found || requires_grad(value);
  }
  return found;
}

// `new_state` is the shape of a final state that the call would allocate, or None.
nb::tuple plan_forward(const nb::tuple& inputs, const nb::dict& options, nb::handle new_state) {
  Call call(/*only_plans=*/true);
  Arguments arguments(call, inputs, options);
  deltarule_args& args = arguments.args;
  if (args.out.dtype == 0) {
    args.out = dense_like(args.v);
  }
  if (!new_state.is_none()) {
    args.final_state.dtype = args.v.dtype == DELTARULE_F64 ? DELTARULE_F64 : DELTARULE_F32;
    for (const nb::handle size : new_state) {
      args.final_state.shape[args.final_state.rank++] = nb::cast<int64_t>(size);
    }
    args.final_state = dense_like(args.final_state);
  }
  const deltarule_plan plan = make_plan(call, args);
  call.check_lists(args.faults, [&] { return deltarule_check_indices(&args); });
  return nb::make_tuple(plan.kernel, plan.algorithm, plan.workspace_bytes);
}

bool supports(nb::handle isa, nb::handle device_index) {
  const int32_t wanted = read_isa(isa);
  const int32_t index = read_int32(device_index, "device_index");
  return deltarule_supports(device_of_isa(wanted), index, wanted) != 0;
}

}  // namespace

NB_MODULE(_native, module) {
  module.def("forward", forward);
  module.def("plan_forward", plan_forward, nb::arg(), nb::arg(), nb::arg().none());
  module.def("keyword_names", keyword_names);
  module.def("any_requires_grad", any_requires_grad);
  bind_log(module);
  bind_backward(module);
  module.def("supports", supports);
  module.def("version", deltarule_version);
}

}  // namespace deltarule::python
