#include "call.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

namespace deltarule::test {
namespace {

constexpr int64_t kPastEveryPool = 100000;

bool present(const deltarule_tensor& tensor) { return tensor.dtype != 0; }

Shape shape_of(const deltarule_tensor& tensor) {
  return {tensor.shape, tensor.shape + tensor.rank};
}

}  // namespace

RandomCall::RandomCall(Use use, Freedom freedom, const Choices& choices, Upload upload)
    : use_(use), freedom_(freedom), choices_(choices), tensors_(choices, std::move(upload)) {
  args.struct_size = sizeof(args);
  args.head_mapping = choices.pick({DELTARULE_HEADS_GROUPED, DELTARULE_HEADS_TILED});
  args.state_layout = choices.pick({DELTARULE_STATE_KV, DELTARULE_STATE_VK});
  args.flags |= choices.maybe() ? DELTARULE_L2_NORM_QK : 0;
  args.flags |= choices.one_in(8) ? DELTARULE_INVARIANT : 0;
  args.faults = result("faults", tensors_.dense(DELTARULE_I32, {1}, {0}));
  dtype_ = choices.pick({DELTARULE_BF16, DELTARULE_BF16, DELTARULE_F16, DELTARULE_F32});
  state_type_ = choices.one_in(4) ? DELTARULE_BF16 : DELTARULE_F32;
  choose_dims();
  choose_rows();
  add_tokens();
  add_gates();
  add_states();
  if (use == Use::kPlain) {
    add_checkpoints();
  } else if (use == Use::kDrafts) {
    add_token_states();
  } else if (use == Use::kLog) {
    add_log();
  } else if (use != Use::kBackward) {
    add_layer();
  }
  if (is_backward(use)) {
    add_gradients();
  }
}

deltarule_status RandomCall::plan(const deltarule_context& context, deltarule_plan& plan) const {
  plan.struct_size = sizeof(plan);
  return is_backward(use_) ? deltarule_plan_backward(&args, &gradients, &context, &plan)
                           : deltarule_plan_forward(&args, &context, &plan);
}

deltarule_status RandomCall::run(const deltarule_context& context) const {
  if (is_backward(use_)) {
    return deltarule_backward(&args, &gradients, &context);
  }
  deltarule_status status = deltarule_forward(&args, &context);
  if (status == DELTARULE_OK && use_ == Use::kLog) {
    status = deltarule_forward(&args, &context);
    return status == DELTARULE_OK ? deltarule_flush_log(&flush, &context) : status;
  }
  return status;
}

void RandomCall::choose_dims() {
  using Dims = std::pair<int64_t, int64_t>;
  const int64_t widest = freedom_.large && choices_.one_in(3) ? DELTARULE_MAX_HEAD_DIM : 40;
  Dims dims{choices_.between(1, widest), choices_.between(1, widest)};
  if (freedom_.large && !choices_.one_in(4)) {
    const Dims other = choices_.pick<Dims>({{64, 64}, {96, 192}, {128, 256}, {256, 256}});
    dims = choices_.one_in(3) ? other : Dims{128, 128};
  }
  std::tie(key_dim_, value_dim_) = dims;
  qk_heads_ = choices_.between(1, 2);
  value_heads_ = qk_heads_ * choices_.between(1, 2);
}

// Besides ordinary batches: decode, one sequence long enough to split, and enough to fill a GPU.
void RandomCall::choose_rows() {
  const bool has_drafts = use_ == Use::kDrafts || use_ == Use::kLog;
  const bool extreme = freedom_.large && key_dim_ * value_dim_ <= 128 * 128 && choices_.one_in(3);
  sequences_ = choices_.one_in(16) ? 0 : choices_.between(1, 3);
  longest_ = has_drafts ? choices_.pick({1, 4, 9}) : choices_.pick({1, 5, 70, 140});
  if (extreme && !has_drafts && choices_.maybe()) {
    sequences_ = qk_heads_ = value_heads_ = 1;
    longest_ = 1500;
  } else if (extreme && use_ != Use::kDrafts) {
    sequences_ = 72 / value_heads_;
    longest_ = std::min<int64_t>(longest_, 24);
  }
  const bool packed = choices_.maybe();
  std::vector<int64_t> bounds{packed && choices_.one_in(8) ? 3 : 0};
  for (int64_t sequence = 0; sequence < sequences_; ++sequence) {
    lengths_.push_back(packed && sequence > 0 ? choices_.between(0, longest_) : longest_);
    bounds.push_back(bounds.back() + lengths_.back());
  }
  batch_ = packed ? 1 : sequences_;
  tokens_ = packed ? bounds.back() + choices_.pick({0, 0, 5}) : longest_;
  if (packed) {
    args.cu_seqlens = indices({sequences_ + 1}, bounds);
  }
}

void RandomCall::add_tokens() {
  const double unit = std::sqrt(2.0 / static_cast<double>(key_dim_));
  args.q = tensors_.uniform(dtype_, {batch_, tokens_, qk_heads_, key_dim_}, -unit, unit);
  args.k = tensors_.uniform(dtype_, shape_of(args.q), -unit, unit);
  args.v = tensors_.uniform(dtype_, {batch_, tokens_, value_heads_, value_dim_}, -1, 1);
  if (!is_backward(use_)) {
    args.out = result("out", tensors_.poisoned(dtype_, shape_of(args.v)));
  }
}

void RandomCall::add_gates() {
  const auto gate = [&](int64_t channels, double low, double high) {
    Shape shape{batch_, tokens_, choices_.one_in(4) ? qk_heads_ : value_heads_, channels};
    shape.resize(channels == 0 ? 3 : 4);
    return tensors_.uniform(gate_type(), shape, low, high);
  };
  const int64_t channel_gates = choices_.pick({0, 0, 1, 2});  // GDN, KDA, GDN-2
  if (!choices_.one_in(8)) {
    const int64_t channels = channel_gates > 0 && !choices_.one_in(8) ? key_dim_ : 0;
    args.g = gate(channels, choices_.pick({-0.1, -0.1, -5.0}), 0);
  }
  if (present(args.g) && choices_.one_in(3)) {
    args.gate_activation = choices_.pick({DELTARULE_GATE_SOFTPLUS, DELTARULE_GATE_BOUNDED});
    args.gate_lower_bound = args.gate_activation == DELTARULE_GATE_BOUNDED ? -1 : 0;
    Shape shape{args.g.shape[2]};
    args.a_log = tensors_.uniform(gate_type(), shape, -2, 0);
    if (args.g.rank == 4 && choices_.maybe()) {
      shape.push_back(key_dim_);
    }
    args.dt_bias = tensors_.uniform(gate_type(), shape, -3, 0);
  }
  if (channel_gates == 2) {
    args.w = gate(value_dim_, 0, 1);
  }
  if (channel_gates == 2 || !choices_.one_in(8)) {
    args.beta = gate(channel_gates == 2 ? key_dim_ : 0, 0, 1);
    args.beta_activation = choices_.pick({DELTARULE_BETA_IDENTITY, DELTARULE_BETA_SIGMOID});
  }
}

void RandomCall::add_states() {
  const bool in_place = use_ == Use::kLog || (!is_backward(use_) && choices_.maybe());
  const bool pooled = !is_backward(use_) && choices_.maybe();
  const int64_t count = sequences_ + (pooled ? 1 : 0);
  const Shape shape = state_shape({count});
  if (in_place || !choices_.one_in(4)) {
    args.initial_state = tensors_.uniform(state_type_, shape, -1, 1);
  }
  if (in_place) {
    args.final_state = result("final_state", args.initial_state);
  } else if (!is_backward(use_) && !choices_.one_in(8)) {
    args.final_state = result("final_state", tensors_.poisoned(state_type_, shape));
  }
  if (!pooled) {
    return;
  }
  args.flags |= choices_.maybe() ? DELTARULE_HAS_PADDING_SLOT : 0;
  args.read_slots = slots({sequences_}, count);
  if (!in_place && choices_.maybe()) {
    args.write_slots = slots({sequences_}, sequences_);
  }
  if (choices_.maybe()) {
    std::vector<int64_t> flags(sequences_);
    std::ranges::generate(flags, [&] { return choices_.between(0, 1); });
    args.has_initial_state = indices({sequences_}, flags);
  }
}

void RandomCall::add_checkpoints() {
  if (choices_.one_in(8)) {
    args.flags |= DELTARULE_HAS_STATE_LIMIT;
    args.state_limit = choices_.pick({0.5F, 1e6F});
  }
  if (!choices_.one_in(4)) {
    return;
  }
  std::vector<int64_t> positions;
  for (const int64_t length : lengths_) {
    positions.push_back(choices_.between(1, std::max<int64_t>(length - 1, 1)));
    positions.push_back(length);
  }
  args.checkpoint_positions = indices({sequences_, 2}, positions);
  args.checkpoint_slots = slots({sequences_, 2}, 2 * sequences_);
  args.checkpoints =
      result("checkpoints", tensors_.poisoned(state_type_, state_shape({2 * sequences_})));
}

void RandomCall::add_token_states() {
  const int64_t count = sequences_ * longest_;
  const bool slot_per_token = choices_.maybe();
  const Shape leading = slot_per_token ? Shape{count} : Shape{sequences_, longest_};
  args.token_states =
      result("token_states", tensors_.uniform(state_type_, state_shape(leading), -1, 1));
  if (slot_per_token || choices_.maybe()) {
    args.token_slots =
        slot_per_token ? slots({sequences_, longest_}, count) : slots({sequences_}, sequences_);
  }
  add_drafts();
  if (choices_.maybe()) {
    drafts.accepted = {};
  } else {
    args.initial_state = {};
  }
}

void RandomCall::add_drafts() {
  args.drafts = &drafts;
  drafts.struct_size = sizeof(drafts);
  std::vector<int64_t> accepted;
  std::vector<int64_t> parents;
  for (const int64_t length : lengths_) {
    accepted.push_back(
        choices_.one_in(16) ? 0 : choices_.between(std::min<int64_t>(length, 1), length));
    for (int64_t token = 0; token < longest_; ++token) {
      parents.push_back(choices_.between(-1, token - 1));
    }
  }
  drafts.accepted = indices({sequences_}, accepted);
  if (drafts.log_mode == DELTARULE_LOG_VERIFY && choices_.maybe()) {
    drafts.parents = indices({sequences_, longest_}, parents);
  }
}

void RandomCall::add_log() {
  drafts.log_mode = choices_.pick({DELTARULE_LOG_VERIFY, DELTARULE_LOG_VERIFY, DELTARULE_LOG_DECODE,
                                   DELTARULE_LOG_DECODE, DELTARULE_LOG_FLUSH});
  add_drafts();
  // Without a tree, some sequences may be too long for the log.
  const int64_t room = choices_.pick({0, 3, 16, present(drafts.parents) ? 0 : -2});
  const int64_t floats =
      deltarule_log_floats(static_cast<int32_t>(key_dim_), static_cast<int32_t>(value_dim_),
                           static_cast<int32_t>(std::max<int64_t>(longest_ + room, 1)));
  std::vector<int32_t> words(freedom_.wild_indices ? 7 : 1);
  if (freedom_.wild_indices) {
    std::ranges::generate(words, [&] { return choices_.pick({0, 1, 3, 33, 0x01020304, -1}); });
  }
  drafts.log =
      tensors_.dense(DELTARULE_F32, {args.final_state.shape[0], value_heads_, floats}, words);
  flush = {.struct_size = sizeof(flush),
           .flags = args.flags & DELTARULE_HAS_PADDING_SLOT,
           .state = args.final_state,
           .log = drafts.log,
           .slots = args.read_slots,
           .accepted = drafts.accepted,
           .faults = args.faults,
           .padding_slot = args.padding_slot,
           .state_layout = args.state_layout,
           .reserved = 0,
           .conv_weight = {},
           .conv_state = {},
           .rounding_seed = {}};
  if (drafts.log_mode == DELTARULE_LOG_DECODE && choices_.maybe()) {
    add_layer();
  }
}

void RandomCall::add_layer() {
  args.layer = &layer;
  layer.struct_size = sizeof(layer);
  const int64_t channels = 2 * qk_heads_ * key_dim_ + value_heads_ * value_dim_;
  const int64_t pool = std::max(args.initial_state.shape[0], args.final_state.shape[0]);
  if (!choices_.one_in(4)) {
    args.flags |= DELTARULE_L2_NORM_QK;  // convolved keys have any length
    const int64_t width = choices_.pick({4, 4, 1, 2, 3});
    layer.conv_weight = tensors_.uniform(gate_type(), {channels, width}, -1, 1);
    if (choices_.maybe()) {
      layer.conv_bias = tensors_.uniform(gate_type(), {channels}, -0.1, 0.1);
    }
    if (pool > 0 && !present(args.write_slots) && !choices_.one_in(4)) {
      const Shape shape{pool, channels, width - choices_.between(0, 1)};
      layer.conv_state = result("conv_state", tensors_.uniform(gate_type(), shape, -0.2, 0.2));
    }
  }
  if (!choices_.one_in(4)) {
    layer.norm_activation = choices_.pick({DELTARULE_NORM_SILU, DELTARULE_NORM_SIGMOID});
    layer.norm_gate = tensors_.uniform(gate_type(), shape_of(args.v), -2, 2);
    layer.norm_weight = tensors_.uniform(gate_type(), {value_dim_}, 0.5, 1.5);
    layer.norm_epsilon = 1e-3;  // else a narrow head's output near zero is all rounding error
  }
}

void RandomCall::add_gradients() {
  gradients.struct_size = sizeof(gradients);
  gradients.out = tensors_.uniform(dtype_, shape_of(args.v), -1, 1);
  if (choices_.maybe()) {
    gradients.final_state = tensors_.uniform(state_type_, state_shape({sequences_}), -1, 1);
  }
  const int64_t wanted_one_in = choices_.pick({1, 1, 1, 3});
  const auto want = [&](const char* name, const deltarule_tensor& argument) {
    return present(argument) && choices_.one_in(wanted_one_in)
               ? result(name, tensors_.poisoned(argument.dtype, shape_of(argument)))
               : deltarule_tensor{};
  };
  gradients.q = want("gradients.q", args.q);
  gradients.k = want("gradients.k", args.k);
  gradients.v = want("gradients.v", args.v);
  gradients.g = want("gradients.g", args.g);
  gradients.beta = want("gradients.beta", args.beta);
  gradients.w = want("gradients.w", args.w);
  gradients.a_log = want("gradients.a_log", args.a_log);
  gradients.dt_bias = want("gradients.dt_bias", args.dt_bias);
  gradients.initial_state = want("gradients.initial_state", args.initial_state);
  if (use_ == Use::kLayerBackward) {
    gradients.conv_weight = want("gradients.conv_weight", layer.conv_weight);
    gradients.conv_bias = want("gradients.conv_bias", layer.conv_bias);
    gradients.conv_state = want("gradients.conv_state", layer.conv_state);
    gradients.norm_gate = want("gradients.norm_gate", layer.norm_gate);
    gradients.norm_weight = want("gradients.norm_weight", layer.norm_weight);
    if (present(layer.conv_state) && choices_.maybe()) {
      gradients.final_conv_state = tensors_.uniform(gate_type(), shape_of(layer.conv_state), -1, 1);
    }
  }
}

int32_t RandomCall::gate_type() const { return choices_.maybe() ? dtype_ : DELTARULE_F32; }

Shape RandomCall::state_shape(Shape leading) const {
  const bool key_major = args.state_layout == DELTARULE_STATE_KV;
  leading.insert(leading.end(), {value_heads_, key_major ? key_dim_ : value_dim_,
                                 key_major ? value_dim_ : key_dim_});
  return leading;
}

deltarule_tensor RandomCall::result(const char* name, const deltarule_tensor& made_last) {
  tensors_.mark_result(name);
  return made_last;
}

deltarule_tensor RandomCall::indices(const Shape& shape, std::vector<int64_t> values) {
  for (int64_t& value : values) {
    if (freedom_.wild_indices && choices_.one_in(4)) {
      value = choices_.pick<int64_t>({-1, 0, choices_.between(0, tokens_ + 1), INT32_MAX, INT32_MIN,
                                      int64_t{1} << 32, INT64_MAX, INT64_MIN});
    }
  }
  return tensors_.indices(shape, values);
}

deltarule_tensor RandomCall::slots(const Shape& shape, int64_t end) {
  std::vector<int64_t> values(std::reduce(shape.begin(), shape.end(), 1, std::multiplies{}));
  for (int64_t& value : values) {
    --end;
    value = choices_.one_in(12) ? choices_.pick<int64_t>({-1, kPastEveryPool}) : end;
  }
  return indices(shape, values);
}

}  // namespace deltarule::test
