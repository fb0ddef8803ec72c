#include "arguments.hpp"

#include <iterator>
#include <string>
#include <string_view>

#include "errors.hpp"
#include "scalars.hpp"
#include "serving.hpp"

namespace deltarule::python {
namespace {

struct TensorField {
  std::string_view name;
  deltarule_tensor deltarule_args::*field;
  Use use;
};

constexpr TensorField kInputs[] = {
    {"q", &deltarule_args::q, Use::kChannels},       {"k", &deltarule_args::k, Use::kChannels},
    {"v", &deltarule_args::v, Use::kChannels},       {"g", &deltarule_args::g, Use::kChannels},
    {"beta", &deltarule_args::beta, Use::kChannels}, {"w", &deltarule_args::w, Use::kChannels},
};

constexpr TensorField kTensorOptions[] = {
    {"out", &deltarule_args::out, Use::kWrite},
    {"initial_state", &deltarule_args::initial_state, Use::kChannels},
    {"final_state", &deltarule_args::final_state, Use::kWrite},
    {"cu_seqlens", &deltarule_args::cu_seqlens, Use::kIndices},
    {"a_log", &deltarule_args::a_log, Use::kRead},
    {"dt_bias", &deltarule_args::dt_bias, Use::kRead},
    {"read_slots", &deltarule_args::read_slots, Use::kIndices},
    {"write_slots", &deltarule_args::write_slots, Use::kIndices},
    {"has_initial_state", &deltarule_args::has_initial_state, Use::kIndices},
    {"token_states", &deltarule_args::token_states, Use::kWrite},
    {"token_slots", &deltarule_args::token_slots, Use::kIndices},
    {"checkpoints", &deltarule_args::checkpoints, Use::kWrite},
    {"checkpoint_positions", &deltarule_args::checkpoint_positions, Use::kIndices},
    {"checkpoint_slots", &deltarule_args::checkpoint_slots, Use::kIndices},
    {"faults", &deltarule_args::faults, Use::kWrite},
};

// Each reader returns false if `key` is not one of its options.

bool read_tensor_option(Call& call, std::string_view key, nb::handle value, deltarule_args& args) {
  for (const TensorField& option : kTensorOptions) {
    if (option.name == key) {
      args.*option.field = call.view(value, option.name.data(), option.use);
      return true;
    }
  }
  return false;
}

bool read_choice_option(std::string_view key, nb::handle value, deltarule_args& args) {
  const auto choose = [&](int32_t& field, std::initializer_list<Choice> choices) {
    field = value.is_none() ? 0 : read_choice(value, key.data(), choices);
    return true;
  };
  if (key == "state_layout") {
    args.state_layout = read_state_layout(value);
    return true;
  }
  if (key == "head_mapping") {
    return choose(args.head_mapping,
                  {{"grouped", DELTARULE_HEADS_GROUPED}, {"tiled", DELTARULE_HEADS_TILED}});
  }
  if (key == "gate_activation") {
    return choose(args.gate_activation, {{"log_decay", DELTARULE_GATE_LOG_DECAY},
                                         {"softplus", DELTARULE_GATE_SOFTPLUS},
                                         {"bounded", DELTARULE_GATE_BOUNDED}});
  }
  if (key == "beta_activation") {
    return choose(args.beta_activation, {{"identity", DELTARULE_BETA_IDENTITY},
                                         {"sigmoid", DELTARULE_BETA_SIGMOID},
                                         {"double_sigmoid", DELTARULE_BETA_DOUBLE_SIGMOID}});
  }
  if (key == "algorithm") {
    return choose(args.algorithm, {{"auto", DELTARULE_ALGORITHM_AUTO},
                                   {"recurrent", DELTARULE_ALGORITHM_RECURRENT},
                                   {"chunked", DELTARULE_ALGORITHM_CHUNKED},
                                   {"reference", DELTARULE_ALGORITHM_REFERENCE}});
  }
  return false;
}

bool read_scalar_option(std::string_view key, nb::handle value, deltarule_args& args) {
  const auto set = [&]<typename Field>(Field& field, auto read, uint32_t presence_flag) {
    if (!value.is_none()) {
      field = static_cast<Field>(read(value, key.data()));
      args.flags |= presence_flag;
    }
    return true;
  };
  const auto toggle = [&](uint32_t flag) {
    args.flags |= !value.is_none() && read_flag(value, key.data()) ? flag : 0;
    return true;
  };
  if (key == "l2_norm") {
    return toggle(DELTARULE_L2_NORM_QK);
  }
  if (key == "invariant") {
    return toggle(DELTARULE_INVARIANT);
  }
  if (key == "scale") {
    return set(args.scale, read_number, DELTARULE_HAS_SCALE);
  }
  if (key == "gate_lower_bound") {
    return set(args.gate_lower_bound, read_number, 0);
  }
  if (key == "gate_cap") {
    return set(args.gate_cap, read_number, DELTARULE_HAS_GATE_CAP);
  }
  if (key == "state_limit") {
    return set(args.state_limit, read_number, DELTARULE_HAS_STATE_LIMIT);
  }
  if (key == "padding_slot") {
    return set(args.padding_slot, read_integer, DELTARULE_HAS_PADDING_SLOT);
  }
  return false;
}

bool read_context_option(Call& call, std::string_view key, nb::handle value) {
  if (key == "isa") {
    deltarule_context& context = call.context();
    context.isa = value.is_none() ? DELTARULE_ISA_BEST : read_isa(value, "isa");
    if (context.isa != DELTARULE_ISA_BEST && device_of_isa(context.isa) != context.device) {
      raise_value("isa", context.device == DELTARULE_CPU ? "a CPU's" : "a GPU's",
                  nb::repr(value).c_str());
    }
  } else if (key == "threads") {
    call.context().threads = value.is_none() ? 0 : read_int32(value, "threads");
  } else if (key == "workspace") {
    if (!value.is_none()) {
      call.use_workspace(value, "workspace");
    }
  } else {
    return false;
  }
  return true;
}

}  // namespace

int32_t read_state_layout(nb::handle value) {
  return value.is_none() ? 0
                         : read_choice(value, "state_layout",
                                       {{"kv", DELTARULE_STATE_KV}, {"vk", DELTARULE_STATE_VK}});
}

int32_t read_isa(nb::handle value, const char* name) {
  return read_choice(value, name,
                     {{"best", DELTARULE_ISA_BEST},
                      {"baseline", DELTARULE_ISA_BASELINE},
                      {"avx2", DELTARULE_ISA_AVX2},
                      {"avx512", DELTARULE_ISA_AVX512},
                      {"sm80", DELTARULE_ISA_SM80},
                      {"sm90", DELTARULE_ISA_SM90}});
}

deltarule_args read_arguments(Call& call, const nb::tuple& inputs, const nb::dict& options) {
  deltarule_args args{};
  args.struct_size = sizeof(args);
  args.flags = DELTARULE_KNOWN_POINTERS;  // DLPack names each tensor's device, and `call` checks it
  if (inputs.size() != std::size(kInputs)) {
    raise_value("inputs", "(q, k, v, g, beta, w)", std::to_string(inputs.size()) + " items");
  }
  for (size_t position = 0; position < std::size(kInputs); ++position) {
    const TensorField& input = kInputs[position];
    args.*input.field = call.view(inputs[position], input.name.data(), input.use);
  }
  ServingOptions serving(call, args);
  for (const auto [keyword, value] : options) {
    const std::string_view key = read_text(keyword, "keyword");
    const bool known = read_tensor_option(call, key, value, args) ||
                       read_scalar_option(key, value, args) ||
                       read_choice_option(key, value, args) ||
                       read_context_option(call, key, value) || serving.read(key, value);
    if (!known) {
      throw nb::type_error(("unexpected keyword argument '" + std::string(key) + "'").c_str());
    }
  }
  if (args.gate_lower_bound != 0 && args.gate_activation != DELTARULE_GATE_BOUNDED) {
    raise_value("gate_lower_bound", "None unless gate_activation is 'bounded'", "a number");
  }
  return args;
}

}  // namespace deltarule::python
