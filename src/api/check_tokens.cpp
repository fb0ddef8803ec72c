// Checks of the options and of the tensors that have a row for each token.
#include <cmath>
#include <sstream>
#include <utility>

#include "api/checks.hpp"

namespace deltarule::detail {
namespace {

constexpr uint32_t kKnownFlags = DELTARULE_L2_NORM_QK | DELTARULE_HAS_SCALE |
                                 DELTARULE_HAS_PADDING_SLOT | DELTARULE_HAS_GATE_CAP |
                                 DELTARULE_HAS_STATE_LIMIT | DELTARULE_INVARIANT |
                                 DELTARULE_KNOWN_POINTERS | DELTARULE_SINGLE_DECAY;

bool has(const deltarule_args& args, deltarule_flag flag) { return (args.flags & flag) != 0; }

Status check_number(const char* name, double value, const char* expected, bool valid) {
  if (valid) {
    return {};
  }
  std::ostringstream text;
  text << value;
  return invalid(name, expected, text.str());
}

Status check_choices(const deltarule_args& args, Problem& problem) {
  if ((args.flags & ~kKnownFlags) != 0) {
    return invalid("flags", "deltarule_flag bits", args.flags);
  }
  DELTARULE_TRY(check_choice("head_mapping", args.head_mapping, DELTARULE_HEADS_TILED));
  DELTARULE_TRY(check_choice("state_layout", args.state_layout, DELTARULE_STATE_VK));
  DELTARULE_TRY(check_choice("gate_activation", args.gate_activation, DELTARULE_GATE_BOUNDED));
  DELTARULE_TRY(
      check_choice("beta_activation", args.beta_activation, DELTARULE_BETA_DOUBLE_SIGMOID));
  DELTARULE_TRY(check_choice("algorithm", args.algorithm, DELTARULE_ALGORITHM_REFERENCE));
  problem.state_layout = static_cast<deltarule_state_layout>(args.state_layout);
  problem.gate_activation = static_cast<deltarule_gate_activation>(args.gate_activation);
  problem.beta_activation = static_cast<deltarule_beta_activation>(args.beta_activation);
  problem.l2_norm = has(args, DELTARULE_L2_NORM_QK);
  problem.invariant = has(args, DELTARULE_INVARIANT);
  problem.padding_slot = has(args, DELTARULE_HAS_PADDING_SLOT) ? args.padding_slot : -1;
  return {};
}

// A number that was set, and that the call would not use.
Status refuse_unused_numbers(const deltarule_args& args) {
  DELTARULE_TRY(
      check_needs("scale", args.scale != 0, "DELTARULE_HAS_SCALE", has(args, DELTARULE_HAS_SCALE)));
  DELTARULE_TRY(check_needs("gate_cap", args.gate_cap != 0, "DELTARULE_HAS_GATE_CAP",
                            has(args, DELTARULE_HAS_GATE_CAP)));
  DELTARULE_TRY(check_needs("state_limit", args.state_limit != 0, "DELTARULE_HAS_STATE_LIMIT",
                            has(args, DELTARULE_HAS_STATE_LIMIT)));
  DELTARULE_TRY(check_needs("padding_slot", args.padding_slot > 0, "DELTARULE_HAS_PADDING_SLOT",
                            has(args, DELTARULE_HAS_PADDING_SLOT)));
  return check_needs("gate_lower_bound", args.gate_lower_bound != 0, "the bounded gate_activation",
                     args.gate_activation == DELTARULE_GATE_BOUNDED);
}

Status check_numbers(const deltarule_args& args, Problem& problem) {
  DELTARULE_TRY(refuse_unused_numbers(args));
  problem.scale = has(args, DELTARULE_HAS_SCALE) ? args.scale : 1 / std::sqrt(problem.key_dim);
  DELTARULE_TRY(
      check_number("scale", problem.scale, "a finite number", std::isfinite(problem.scale)));
  if (problem.gate_activation == DELTARULE_GATE_BOUNDED) {
    const float bound = problem.gate_lower_bound = args.gate_lower_bound;
    DELTARULE_TRY(check_number("gate_lower_bound", bound, "a finite negative number",
                               bound < 0 && std::isfinite(bound)));
  }
  if (has(args, DELTARULE_HAS_GATE_CAP)) {
    problem.gate_cap = args.gate_cap;
    DELTARULE_TRY(check_needs("gate_cap", true, "g", present(args.g)));
    DELTARULE_TRY(
        check_number("gate_cap", args.gate_cap, "a finite number", std::isfinite(args.gate_cap)));
  }
  if (has(args, DELTARULE_HAS_STATE_LIMIT)) {
    const float limit = problem.state_limit = args.state_limit;
    DELTARULE_TRY(check_number("state_limit", limit, "a finite positive number",
                               limit > 0 && std::isfinite(limit)));
  }
  return {};
}

Status check_head_dim(const char* name, const char* axis, int64_t size) {
  if (size < 1 || size > DELTARULE_MAX_HEAD_DIM) {
    return invalid(name, axis + (" from 1 to " + std::to_string(DELTARULE_MAX_HEAD_DIM)), size);
  }
  return {};
}

Status check_count(const char* name, const char* what, int64_t first, int64_t second) {
  if (first > kMaxCount || second > kMaxCount || first * second > kMaxCount) {
    return invalid(name, std::string(what) + " below 2^31",
                   std::to_string(first) + " x " + std::to_string(second));
  }
  return {};
}

Status check_qkv(const deltarule_args& args, Problem& problem) {
  DELTARULE_TRY(
      check_rows("q", args.q, allowed_types(args, kInputTypes), {{"B"}, {"T"}, {"H"}, {"K"}}));
  const TypeSet types = allowed_types(args, only(args.q.dtype));
  const Axis batch{"B", args.q.shape[0]};
  const Axis tokens{"T", args.q.shape[1]};
  const int64_t qk_heads = args.q.shape[2];
  const int64_t key_dim = args.q.shape[3];
  DELTARULE_TRY(check_rows("k", args.k, types, {batch, tokens, {"H", qk_heads}, {"K", key_dim}}));
  DELTARULE_TRY(check_rows("v", args.v, types, {batch, tokens, {"HV"}, {"V"}}));
  const int64_t value_heads = args.v.shape[2];
  DELTARULE_TRY(check_head_dim("q", "K", key_dim));
  DELTARULE_TRY(check_head_dim("v", "V", args.v.shape[3]));
  DELTARULE_TRY(check_count("q", "B x T", batch.size, tokens.size));
  DELTARULE_TRY(check_count("q", "B x H", batch.size, qk_heads));
  DELTARULE_TRY(check_count("v", "B x HV", batch.size, value_heads));
  if (value_heads != 0 && (qk_heads == 0 || value_heads % qk_heads != 0)) {
    return invalid("v", "a multiple of q's " + std::to_string(qk_heads) + " heads", value_heads);
  }
  DELTARULE_TRY(check_sequences("q", batch.size));
  problem.batch = problem.sequences = batch.size;
  problem.tokens = tokens.size;
  problem.qk_heads = static_cast<int32_t>(qk_heads);
  problem.value_heads = static_cast<int32_t>(value_heads);
  problem.key_dim = static_cast<int32_t>(key_dim);
  problem.value_dim = static_cast<int32_t>(args.v.shape[3]);
  problem.q = token_view(args.q, problem.value_heads, args.head_mapping);
  problem.k = token_view(args.k, problem.value_heads, args.head_mapping);
  problem.v = token_view(args.v, problem.value_heads, args.head_mapping);
  return {};
}

Status check_gate(const char* name, const deltarule_tensor& gate, bool per_channel, Axis channels,
                  const deltarule_args& args, const Problem& problem, TokenView& view) {
  const TypeSet types = allowed_types(args, only(DELTARULE_F32) | only(args.q.dtype));
  const Axis batch{"B", problem.batch};
  const Axis tokens{"T", problem.tokens};
  const Axis heads{"H or HV"};
  DELTARULE_TRY(per_channel ? check_rows(name, gate, types, {batch, tokens, heads, channels})
                            : check_tensor(name, gate, types, {batch, tokens, heads}));
  if (gate.shape[2] != problem.qk_heads && gate.shape[2] != problem.value_heads) {
    return invalid(name,
                   "H=" + std::to_string(problem.qk_heads) +
                       " or HV=" + std::to_string(problem.value_heads) + " heads",
                   gate.shape[2]);
  }
  view = token_view(gate, problem.value_heads, args.head_mapping);
  return {};
}

Status check_gates(const deltarule_args& args, Problem& problem) {
  const Axis keys{"K", problem.key_dim};
  if (present(args.g)) {
    DELTARULE_TRY(check_gate("g", args.g, args.g.rank > 3, keys, args, problem, problem.g));
  }
  if (present(args.beta)) {
    DELTARULE_TRY(
        check_gate("beta", args.beta, args.beta.rank > 3, keys, args, problem, problem.beta));
  }
  DELTARULE_TRY(check_needs("w", present(args.w), "a per-channel beta", problem.beta.per_channel));
  if (problem.beta.per_channel) {
    if (!present(args.w)) {
      return invalid("w", "a write gate beside the per-channel beta", "none");
    }
    DELTARULE_TRY(
        check_gate("w", args.w, true, {"V", problem.value_dim}, args, problem, problem.w));
    problem.variant = Variant::kChannelGates;
  } else if (problem.g.per_channel) {
    problem.variant = Variant::kChannelDecay;
  }
  return check_needs("beta_activation", args.beta_activation != DELTARULE_BETA_IDENTITY, "beta",
                     present(args.beta));
}

Status check_gate_parameters(const deltarule_args& args, Problem& problem) {
  const bool activated = args.gate_activation != DELTARULE_GATE_LOG_DECAY;
  DELTARULE_TRY(check_needs("gate_activation", activated, "g", present(args.g)));
  DELTARULE_TRY(check_needs("a_log", present(args.a_log), "a gate_activation", activated));
  DELTARULE_TRY(check_needs("dt_bias", present(args.dt_bias), "a gate_activation", activated));
  const TypeSet types = allowed_types(args, kInputTypes);
  const Axis heads{"g's heads", args.g.shape[2]};
  if (present(args.a_log)) {
    DELTARULE_TRY(check_tensor("a_log", args.a_log, types, {heads}));
    problem.a_log = parameter_view(args.a_log);
  }
  if (present(args.dt_bias)) {
    DELTARULE_TRY(problem.g.per_channel && args.dt_bias.rank > 1
                      ? check_rows("dt_bias", args.dt_bias, types, {heads, {"K", problem.key_dim}})
                      : check_tensor("dt_bias", args.dt_bias, types, {heads}));
    problem.dt_bias = parameter_view(args.dt_bias);
  }
  return {};
}

Status check_packing(const deltarule_args& args, Problem& problem) {
  if (!present(args.cu_seqlens)) {
    return {};
  }
  DELTARULE_TRY(check_tensor("cu_seqlens", args.cu_seqlens, kIndexTypes, {{"N + 1"}}));
  if (args.cu_seqlens.shape[0] == 0) {
    return invalid("cu_seqlens", "at least one entry", "none");
  }
  if (problem.batch != 1) {
    return invalid("q", "B=1 with cu_seqlens", problem.batch);
  }
  problem.sequences = args.cu_seqlens.shape[0] - 1;
  DELTARULE_TRY(check_sequences("cu_seqlens", problem.sequences));
  problem.cu_seqlens = index_view(args.cu_seqlens);
  return check_count("cu_seqlens", "N x HV", problem.sequences, problem.value_heads);
}

Status check_single_decay(const deltarule_args& args, Problem& problem) {
  const bool single = problem.single_decay = has(args, DELTARULE_SINGLE_DECAY);
  DELTARULE_TRY(check_needs("single_decay", single, "a scalar g",
                            problem.g.present() && !problem.g.per_channel));
  const std::pair<const char*, bool> clashes[] = {
      {"cu_seqlens", present(args.cu_seqlens)},
      {"drafts", args.drafts != nullptr},
      {"a layer", args.layer != nullptr},
      {"the chunked algorithm", args.algorithm == DELTARULE_ALGORITHM_CHUNKED}};
  for (const auto& [name, used] : clashes) {
    if (single && used) {
      return invalid("single_decay", std::string("it only without ") + name, "both");
    }
  }
  return {};
}

}  // namespace

Status check_tokens(const deltarule_args& args, Problem& problem, Regions& regions) {
  DELTARULE_TRY(check_choices(args, problem));
  DELTARULE_TRY(check_qkv(args, problem));
  DELTARULE_TRY(check_gates(args, problem));
  DELTARULE_TRY(check_gate_parameters(args, problem));
  DELTARULE_TRY(check_numbers(args, problem));
  DELTARULE_TRY(check_packing(args, problem));
  DELTARULE_TRY(check_single_decay(args, problem));
  regions.known_places = has(args, DELTARULE_KNOWN_POINTERS);
  regions.add("q", args.q, Access::kRead);
  regions.add("k", args.k, Access::kRead);
  regions.add("v", args.v, Access::kRead);
  regions.add("g", args.g, Access::kRead);
  regions.add("beta", args.beta, Access::kRead);
  regions.add("w", args.w, Access::kRead);
  regions.add("a_log", args.a_log, Access::kRead);
  regions.add("dt_bias", args.dt_bias, Access::kRead);
  regions.add("cu_seqlens", args.cu_seqlens, Access::kRead);
  return {};
}

Status check_results(const deltarule_args& args, Problem& problem, Regions& regions) {
  DELTARULE_TRY(check_rows("out", args.out, allowed_types(args, only(args.q.dtype)),
                           {{"B", problem.batch},
                            {"T", problem.tokens},
                            {"HV", problem.value_heads},
                            {"V", problem.value_dim}}));
  problem.out = token_view(args.out, problem.value_heads, args.head_mapping);
  regions.add("out", args.out, Access::kWrite);
  return check_faults(args, problem, regions);
}

Status check_faults(const deltarule_args& args, Problem& problem, Regions& regions) {
  if (present(args.faults)) {
    DELTARULE_TRY(check_tensor("faults", args.faults, only(DELTARULE_I32), {{"words", 1}}));
    problem.faults = static_cast<int32_t*>(args.faults.data);
  }
  regions.add("faults", args.faults, Access::kWrite);
  return {};
}

}  // namespace deltarule::detail
