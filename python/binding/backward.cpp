// deltarule_backward and deltarule_forward_saving on Python arrays.
#include "backward.hpp"

#include <iterator>
#include <string>

#include "deltarule/backward.h"
#include "errors.hpp"
#include "keywords.hpp"

namespace deltarule::python {
namespace {

struct GradientField {
  const char* name;
  deltarule_tensor deltarule_gradients::*field;
  Use use;
};

constexpr GradientField kGradients[] = {
    {"gradients.out", &deltarule_gradients::out, Use::kChannels},
    {"gradients.final_state", &deltarule_gradients::final_state, Use::kChannels},
    {"gradients.final_conv_state", &deltarule_gradients::final_conv_state, Use::kRead},
    {"gradients.saved", &deltarule_gradients::saved, Use::kChannels},
    {"gradients.q", &deltarule_gradients::q, Use::kWrite},
    {"gradients.k", &deltarule_gradients::k, Use::kWrite},
    {"gradients.v", &deltarule_gradients::v, Use::kWrite},
    {"gradients.g", &deltarule_gradients::g, Use::kWrite},
    {"gradients.beta", &deltarule_gradients::beta, Use::kWrite},
    {"gradients.w", &deltarule_gradients::w, Use::kWrite},
    {"gradients.a_log", &deltarule_gradients::a_log, Use::kWrite},
    {"gradients.dt_bias", &deltarule_gradients::dt_bias, Use::kWrite},
    {"gradients.initial_state", &deltarule_gradients::initial_state, Use::kWrite},
    {"gradients.conv_weight", &deltarule_gradients::conv_weight, Use::kWrite},
    {"gradients.conv_bias", &deltarule_gradients::conv_bias, Use::kWrite},
    {"gradients.conv_state", &deltarule_gradients::conv_state, Use::kWrite},
    {"gradients.norm_gate", &deltarule_gradients::norm_gate, Use::kWrite},
    {"gradients.norm_weight", &deltarule_gradients::norm_weight, Use::kWrite},
};

void forward_saving(const nb::tuple& inputs, const nb::dict& options, nb::handle array) {
  Call call;
  const Arguments arguments(call, inputs, options);
  deltarule_tensor saved{};
  call.view(array, "saved", Use::kWrite, saved);
  deltarule_plan plan{};
  plan.struct_size = sizeof(plan);
  Call::raise_unless_ok(
      deltarule_plan_forward_saving(&arguments.args, &saved, &call.context(), &plan));
  call.reserve_workspace(plan.workspace_bytes);
  call.run([&](const deltarule_context* context) {
    return deltarule_forward_saving(&arguments.args, &saved, context);
  });
}

// `arrays` are in the order of kGradients. Returns the kernel's name.
const char* backward(const nb::tuple& inputs, const nb::dict& options, const nb::tuple& arrays) {
  if (arrays.size() != std::size(kGradients)) {
    raise_value("gradients", "one for each field", std::to_string(arrays.size()) + " items");
  }
  Call call;
  const Arguments arguments(call, inputs, options);
  const deltarule_args& args = arguments.args;
  deltarule_gradients gradients{};
  gradients.struct_size = sizeof(gradients);
  for (size_t position = 0; position < std::size(kGradients); ++position) {
    const GradientField& gradient = kGradients[position];
    call.view(arrays[position], gradient.name, gradient.use, gradients.*gradient.field);
  }
  deltarule_plan plan{};
  plan.struct_size = sizeof(plan);
  Call::raise_unless_ok(deltarule_plan_backward(&args, &gradients, &call.context(), &plan));
  call.reserve_workspace(plan.workspace_bytes);
  call.run([&](const deltarule_context* context) {
    return deltarule_backward(&args, &gradients, context);
  });
  return plan.kernel;
}

}  // namespace

void bind_backward(nb::module_& module) {
  module.def("forward_saving", forward_saving);
  module.def("backward", backward);
}

}  // namespace deltarule::python
