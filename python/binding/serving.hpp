// The keywords and entry points of deltarule/serving.h.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

#include "call.hpp"
#include "deltarule/serving.h"

namespace deltarule::python {

// Gives the arguments their drafts and their layer when a keyword first needs them.
class ServingOptions {
 public:
  ServingOptions(Call& call, deltarule_args& args) : call_(call), args_(args) {}

  // False if `key` is not one of these options.
  bool read(std::string_view key, nb::handle value);

 private:
  deltarule_drafts& drafts();
  deltarule_layer& layer();
  bool read_tensor(std::string_view key, nb::handle value);

  Call& call_;
  deltarule_args& args_;
  deltarule_drafts* drafts_ = nullptr;
  deltarule_layer* layer_ = nullptr;
};

void bind_serving(nb::module_& module);

}  // namespace deltarule::python
