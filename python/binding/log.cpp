#include "log.hpp"

#include <string>

#include "errors.hpp"
#include "keywords.hpp"
#include "scalars.hpp"

namespace deltarule::python {
namespace {

int64_t log_floats(nb::handle key_dim, nb::handle value_dim, nb::handle capacity) {
  const int32_t tokens = read_int32(capacity, "capacity");
  if (tokens < 1 || tokens > DELTARULE_MAX_DRAFTS) {
    raise_value("capacity", "1 to " + std::to_string(DELTARULE_MAX_DRAFTS), std::to_string(tokens));
  }
  const int64_t floats =
      deltarule_log_floats(read_int32(key_dim, "state"), read_int32(value_dim, "state"), tokens);
  if (floats == 0) {
    raise_value("state", "K and V from 1 to " + std::to_string(DELTARULE_MAX_HEAD_DIM),
                nb::str("{} and {}").format(key_dim, value_dim).c_str());
  }
  return floats;
}

void flush_log(nb::handle state, nb::handle log, const nb::dict& options) {
  Call call;
  deltarule_flush_args args{};
  args.struct_size = sizeof(args);
  call.view(state, "state", Use::kWrite, args.state);
  call.view(log, "log", Use::kWrite, args.log);
  call.view(options["slots"], "slots", Use::kIndices, args.slots);
  call.view(options["accepted"], "accepted", Use::kIndices, args.accepted);
  call.view(options["faults"], "faults", Use::kWrite, args.faults);
  args.state_layout = read_state_layout(options["state_layout"]);
  if (const nb::object padding = options["padding_slot"]; !padding.is_none()) {
    args.flags = DELTARULE_HAS_PADDING_SLOT;
    args.padding_slot = read_integer(padding, "padding_slot");
  }
  if (const nb::object threads = options["threads"]; !threads.is_none()) {
    call.context().threads = read_int32(threads, "threads");
  }
  call.check_lists(args.faults, [&] { return deltarule_check_flush_indices(&args); });
  call.run([&](const deltarule_context* context) { return deltarule_flush_log(&args, context); });
}

}  // namespace

void bind_log(nb::module_& module) {
  module.def("log_floats", log_floats, nb::arg().none(), nb::arg().none(), nb::arg().none());
  module.def("flush_log", flush_log, nb::arg().none(), nb::arg().none(), nb::arg());
}

}  // namespace deltarule::python
