#include "keywords.hpp"

#include <iterator>
#include <string>
#include <type_traits>

#include "errors.hpp"
#include "scalars.hpp"

namespace deltarule::python {

template <typename Struct>
Struct& Arguments::part() {
  const auto attach = [](const Struct*& pointer, Struct& own) -> Struct& {
    if (pointer == nullptr) {
      own = {};
      own.struct_size = sizeof(Struct);
      pointer = &own;
    }
    return own;
  };
  if constexpr (std::is_same_v<Struct, deltarule_drafts>) {
    return attach(args.drafts, drafts);
  } else if constexpr (std::is_same_v<Struct, deltarule_layer>) {
    return attach(args.layer, layer);
  } else {
    return args;
  }
}

namespace {

template <typename Struct, typename Field>
Field& field_of(Arguments& arguments, Field Struct::*member) {
  return arguments.part<Struct>().*member;
}

// Each reader takes a value that is not None.
using Reader = void (*)(Arguments&, nb::handle value, const char* name);

template <auto kMember, Use kUse>
void tensor(Arguments& arguments, nb::handle value, const char* name) {
  arguments.call.view(value, name, kUse, field_of(arguments, kMember));
}

template <auto kMember, uint32_t kFlag = 0>
void number(Arguments& arguments, nb::handle value, const char* name) {
  auto& field = field_of(arguments, kMember);
  if constexpr (std::is_integral_v<std::remove_reference_t<decltype(field)>>) {
    field = read_integer(value, name);
  } else {
    field = static_cast<std::remove_reference_t<decltype(field)>>(read_number(value, name));
  }
  arguments.args.flags |= kFlag;
}

template <uint32_t kFlag>
void flag(Arguments& arguments, nb::handle value, const char* name) {
  arguments.args.flags |= read_flag(value, name) ? kFlag : 0;
}

// The names are in the order of the enumerators.
template <auto kMember, const auto& kNames>
void choice(Arguments& arguments, nb::handle value, const char* name) {
  field_of(arguments, kMember) = read_choice(value, name, kNames);
}

constexpr std::string_view kLayouts[] = {"kv", "vk"};
constexpr std::string_view kHeadMappings[] = {"grouped", "tiled"};
constexpr std::string_view kGateActivations[] = {"log_decay", "softplus", "bounded"};
constexpr std::string_view kBetaActivations[] = {"identity", "sigmoid", "double_sigmoid"};
constexpr std::string_view kAlgorithms[] = {"auto", "recurrent", "chunked", "reference"};
constexpr std::string_view kLogModes[] = {"verify", "decode", "flush"};
constexpr std::string_view kNormActivations[] = {"silu", "sigmoid"};

void norm_epsilon(Arguments& arguments, nb::handle value, const char* name) {
  number<&deltarule_layer::norm_epsilon>(arguments, value, name);
  if (arguments.layer.norm_epsilon == 0) {  // the C ABI would take it for the default
    raise_value(name, "a positive number", "0");
  }
}

void isa(Arguments& arguments, nb::handle value, const char* name) {
  deltarule_context& context = arguments.call.context();
  context.isa = read_isa(value);
  if (context.isa != DELTARULE_ISA_BEST && device_of_isa(context.isa) != context.device) {
    raise_value(name, context.device == DELTARULE_CPU ? "a CPU's" : "a GPU's",
                nb::repr(value).c_str());
  }
}

void threads(Arguments& arguments, nb::handle value, const char* name) {
  arguments.call.context().threads = read_int32(value, name);
}

void multiprocessors(Arguments& arguments, nb::handle value, const char* name) {
  arguments.call.context().multiprocessors = read_int32(value, name);
}

void workspace(Arguments& arguments, nb::handle value, const char* name) {
  arguments.call.use_workspace(value, name);
}

struct Keyword {
  const char* name;
  Reader read;
};

using Args = deltarule_args;
using Drafts = deltarule_drafts;
using Layer = deltarule_layer;

constexpr Keyword kInputs[] = {
    {"q", tensor<&Args::q, Use::kChannels>},       {"k", tensor<&Args::k, Use::kChannels>},
    {"v", tensor<&Args::v, Use::kChannels>},       {"g", tensor<&Args::g, Use::kChannels>},
    {"beta", tensor<&Args::beta, Use::kChannels>}, {"w", tensor<&Args::w, Use::kChannels>},
};

// Where each keyword goes. deltarule/_options.py says what it is.
constexpr Keyword kKeywords[] = {
    {"scale", number<&Args::scale, DELTARULE_HAS_SCALE>},
    {"initial_state", tensor<&Args::initial_state, Use::kChannels>},
    {"final_state", tensor<&Args::final_state, Use::kWrite>},
    {"out", tensor<&Args::out, Use::kWrite>},
    {"cu_seqlens", tensor<&Args::cu_seqlens, Use::kIndices>},
    {"state_layout", choice<&Args::state_layout, kLayouts>},
    {"head_mapping", choice<&Args::head_mapping, kHeadMappings>},
    {"l2_norm", flag<DELTARULE_L2_NORM_QK>},
    {"gate_activation", choice<&Args::gate_activation, kGateActivations>},
    {"a_log", tensor<&Args::a_log, Use::kRead>},
    {"dt_bias", tensor<&Args::dt_bias, Use::kRead>},
    {"gate_lower_bound", number<&Args::gate_lower_bound>},
    {"gate_cap", number<&Args::gate_cap, DELTARULE_HAS_GATE_CAP>},
    {"single_decay", flag<DELTARULE_SINGLE_DECAY>},
    {"beta_activation", choice<&Args::beta_activation, kBetaActivations>},
    {"state_limit", number<&Args::state_limit, DELTARULE_HAS_STATE_LIMIT>},
    {"read_slots", tensor<&Args::read_slots, Use::kIndices>},
    {"write_slots", tensor<&Args::write_slots, Use::kIndices>},
    {"has_initial_state", tensor<&Args::has_initial_state, Use::kIndices>},
    {"padding_slot", number<&Args::padding_slot, DELTARULE_HAS_PADDING_SLOT>},
    {"token_states", tensor<&Args::token_states, Use::kWrite>},
    {"token_slots", tensor<&Args::token_slots, Use::kIndices>},
    {"checkpoints", tensor<&Args::checkpoints, Use::kWrite>},
    {"checkpoint_positions", tensor<&Args::checkpoint_positions, Use::kIndices>},
    {"checkpoint_slots", tensor<&Args::checkpoint_slots, Use::kIndices>},
    {"rounding_seed", tensor<&Args::rounding_seed, Use::kIndices>},
    {"faults", tensor<&Args::faults, Use::kWrite>},
    {"invariant", flag<DELTARULE_INVARIANT>},
    {"parents", tensor<&Drafts::parents, Use::kIndices>},
    {"accepted", tensor<&Drafts::accepted, Use::kIndices>},
    {"log", tensor<&Drafts::log, Use::kWrite>},
    {"log_pool", tensor<&Drafts::log_pool, Use::kWrite>},
    {"log_mode", choice<&Drafts::log_mode, kLogModes>},
    {"conv_weight", tensor<&Layer::conv_weight, Use::kRead>},
    {"conv_bias", tensor<&Layer::conv_bias, Use::kRead>},
    {"conv_state", tensor<&Layer::conv_state, Use::kWrite>},
    {"conv_token_states", tensor<&Layer::conv_token_states, Use::kWrite>},
    {"conv_checkpoints", tensor<&Layer::conv_checkpoints, Use::kWrite>},
    {"norm_gate", tensor<&Layer::norm_gate, Use::kChannels>},
    {"norm_weight", tensor<&Layer::norm_weight, Use::kRead>},
    {"norm_activation", choice<&Layer::norm_activation, kNormActivations>},
    {"norm_epsilon", norm_epsilon},
    {"algorithm", choice<&Args::algorithm, kAlgorithms>},
    {"isa", isa},
    {"threads", threads},
    {"multiprocessors", multiprocessors},
    {"workspace", workspace},
};

// A dict, since Python's strings know their hashes.
const Keyword& find_keyword(nb::handle name) {
  static const nb::handle kPositions = [] {
    nb::dict positions;
    for (size_t position = 0; position < std::size(kKeywords); ++position) {
      positions[nb::steal(PyUnicode_InternFromString(kKeywords[position].name))] = position;
    }
    return positions.release();
  }();
  PyObject* position = PyDict_GetItem(kPositions.ptr(), name.ptr());
  if (position == nullptr) {
    throw nb::type_error(
        ("unexpected keyword argument '" + std::string(read_text(name, "keyword")) + "'").c_str());
  }
  return kKeywords[PyLong_AsSize_t(position)];
}

}  // namespace

Arguments::Arguments(Call& owner, const nb::tuple& inputs, const nb::dict& options) : call(owner) {
  args.struct_size = sizeof(args);
  args.flags = DELTARULE_KNOWN_POINTERS;  // DLPack names each tensor's device, and `call` checks it
  if (inputs.size() != std::size(kInputs)) {
    raise_value("inputs", "(q, k, v, g, beta, w)", std::to_string(inputs.size()) + " items");
  }
  const auto read = [&](const Keyword& keyword, nb::handle value) {
    if (!value.is_none()) {
      keyword.read(*this, value, keyword.name);
    }
  };
  for (size_t position = 0; position < std::size(kInputs); ++position) {
    read(kInputs[position], inputs[position]);
  }
  for (const auto [name, value] : options) {
    read(find_keyword(name), value);
  }
}

nb::list keyword_names() {
  nb::list names;
  for (const Keyword& keyword : kKeywords) {
    names.append(keyword.name);
  }
  return names;
}

int32_t read_state_layout(nb::handle value) {
  return value.is_none() ? 0 : read_choice(value, "state_layout", kLayouts);
}

int32_t read_isa(nb::handle value) {
  constexpr std::string_view kNames[] = {"best", "baseline", "avx2", "avx512", "sm80", "sm90"};
  constexpr int32_t kValues[] = {DELTARULE_ISA_BEST,   DELTARULE_ISA_BASELINE, DELTARULE_ISA_AVX2,
                                 DELTARULE_ISA_AVX512, DELTARULE_ISA_SM80,     DELTARULE_ISA_SM90};
  return kValues[read_choice(value, "isa", kNames)];
}

}  // namespace deltarule::python
