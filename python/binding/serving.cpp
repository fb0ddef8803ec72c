#include "serving.hpp"

#include <string>

#include "arguments.hpp"
#include "errors.hpp"
#include "scalars.hpp"

namespace deltarule::python {
namespace {

template <typename Struct>
struct Field {
  std::string_view name;
  deltarule_tensor Struct::*member;
  Use use;
};

constexpr Field<deltarule_drafts> kDraftFields[] = {
    {"parents", &deltarule_drafts::parents, Use::kIndices},
    {"accepted", &deltarule_drafts::accepted, Use::kIndices},
    {"log", &deltarule_drafts::log, Use::kWrite},
};

constexpr Field<deltarule_layer> kLayerFields[] = {
    {"conv_weight", &deltarule_layer::conv_weight, Use::kRead},
    {"conv_bias", &deltarule_layer::conv_bias, Use::kRead},
    {"conv_state", &deltarule_layer::conv_state, Use::kWrite},
    {"norm_gate", &deltarule_layer::norm_gate, Use::kChannels},
    {"norm_weight", &deltarule_layer::norm_weight, Use::kRead},
};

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
  args.state = call.view(state, "state", Use::kWrite);
  args.log = call.view(log, "log", Use::kWrite);
  args.slots = call.view(options["slots"], "slots", Use::kIndices);
  args.accepted = call.view(options["accepted"], "accepted", Use::kIndices);
  args.faults = call.view(options["faults"], "faults", Use::kWrite);
  args.state_layout = read_state_layout(options["state_layout"]);
  if (const nb::object padding = options["padding_slot"]; !padding.is_none()) {
    args.flags = DELTARULE_HAS_PADDING_SLOT;
    args.padding_slot = read_integer(padding, "padding_slot");
  }
  if (const nb::object threads = options["threads"]; !threads.is_none()) {
    call.context().threads = read_int32(threads, "threads");
  }
  call.run([&](const deltarule_context* context) { return deltarule_flush_log(&args, context); });
}

}  // namespace

deltarule_drafts& ServingOptions::drafts() {
  if (drafts_ == nullptr) {
    args_.drafts = drafts_ = &call_.extension<deltarule_drafts>();
  }
  return *drafts_;
}

deltarule_layer& ServingOptions::layer() {
  if (layer_ == nullptr) {
    args_.layer = layer_ = &call_.extension<deltarule_layer>();
  }
  return *layer_;
}

bool ServingOptions::read_tensor(std::string_view key, nb::handle value) {
  const auto read_one_of = [&](const auto& fields, auto owner) {
    for (const auto& field : fields) {
      if (field.name == key) {
        if (!value.is_none()) {
          (this->*owner)().*field.member = call_.view(value, field.name.data(), field.use);
        }
        return true;
      }
    }
    return false;
  };
  return read_one_of(kDraftFields, &ServingOptions::drafts) ||
         read_one_of(kLayerFields, &ServingOptions::layer);
}

bool ServingOptions::read(std::string_view key, nb::handle value) {
  if (key != "log_mode" && key != "norm_activation" && key != "norm_epsilon") {
    return read_tensor(key, value);
  }
  if (value.is_none()) {
    return true;
  }
  if (key == "log_mode") {
    drafts().log_mode = read_choice(
        value, "log_mode", {{"verify", DELTARULE_LOG_VERIFY}, {"decode", DELTARULE_LOG_DECODE}});
  } else if (key == "norm_activation") {
    layer().norm_activation =
        read_choice(value, "norm_activation",
                    {{"silu", DELTARULE_NORM_SILU}, {"sigmoid", DELTARULE_NORM_SIGMOID}});
  } else {
    layer().norm_epsilon = read_number(value, "norm_epsilon");
    // The C ABI would take it for the default.
    if (layer().norm_epsilon == 0) {
      raise_value("norm_epsilon", "a positive number", "0");
    }
  }
  return true;
}

void bind_serving(nb::module_& module) {
  module.def("log_floats", log_floats, nb::arg().none(), nb::arg().none(), nb::arg().none());
  module.def("flush_log", flush_log, nb::arg().none(), nb::arg().none(), nb::arg());
}

}  // namespace deltarule::python
