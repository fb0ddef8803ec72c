// ggml lists axes innermost first. Its result holds the output [sequences, tokens, heads, V], then
// snapshots [count, sequences, heads, V, K]: the final state first, then one token back, and so on.
#include "operation.hpp"

#include <algorithm>
#include <initializer_list>
#include <span>

namespace deltarule::ggml {
namespace {

enum Source : uint8_t { kQuery, kKey, kValue, kGate, kBeta, kState, kSources };

struct Sizes {
  int64_t dim;
  int64_t heads;
  int64_t tokens;
  int64_t sequences;
  int64_t snapshots;

  explicit Sizes(const ggml_tensor& node)
      : dim(node.src[kValue]->ne[0]),
        heads(node.src[kValue]->ne[1]),
        tokens(node.src[kValue]->ne[2]),
        sequences(node.src[kValue]->ne[3]),
        snapshots(node.op_params[0]) {}

  [[nodiscard]] int64_t output_floats() const { return sequences * tokens * heads * dim; }
  [[nodiscard]] int64_t snapshot_floats() const { return sequences * heads * dim * dim; }
};

deltarule_tensor dense(void* data, std::initializer_list<int64_t> shape) {
  deltarule_tensor tensor{data, DELTARULE_F32, static_cast<int32_t>(shape.size()), {}, {}};
  std::ranges::copy(shape, tensor.shape);
  int64_t stride = 1;
  for (int axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.stride[axis] = stride;
    stride *= tensor.shape[axis];
  }
  return tensor;
}

// [sequences, tokens, heads, channels], or without the last axis. A lone sequence is broadcast.
deltarule_tensor rows(const ggml_tensor& source, int64_t sequences, bool has_channels = true) {
  deltarule_tensor tensor{source.data, DELTARULE_F32, has_channels ? 4 : 3, {}, {}};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = source.ne[3 - axis];
    tensor.stride[axis] = static_cast<int64_t>(source.nb[3 - axis] / sizeof(float));
  }
  if (tensor.shape[0] == 1) {
    tensor.shape[0] = sequences;
    tensor.stride[0] = 0;
  }
  return tensor;
}

deltarule_args arguments(const ggml_tensor& node) {
  const Sizes sizes(node);
  deltarule_args args{};
  args.struct_size = sizeof args;
  args.flags = DELTARULE_KNOWN_POINTERS;
  args.q = rows(*node.src[kQuery], sizes.sequences);
  args.k = rows(*node.src[kKey], sizes.sequences);
  args.v = rows(*node.src[kValue], sizes.sequences);
  args.g = rows(*node.src[kGate], sizes.sequences, node.src[kGate]->ne[0] > 1);
  args.beta = rows(*node.src[kBeta], sizes.sequences, false);
  args.out = dense(node.data, {sizes.sequences, sizes.tokens, sizes.heads, sizes.dim});
  args.initial_state =
      dense(node.src[kState]->data, {sizes.sequences, sizes.heads, sizes.dim, sizes.dim});
  args.head_mapping = DELTARULE_HEADS_TILED;
  args.state_layout = DELTARULE_STATE_VK;
  return args;
}

bool has_float_rows(const ggml_tensor* source) {
  return source != nullptr && source->type == GGML_TYPE_F32 && ggml_is_contiguous_rows(source);
}

bool has_known_form(const ggml_tensor& node) {
  if (node.op != GGML_OP_GATED_DELTA_NET || node.src[kSources] != nullptr ||
      !std::ranges::all_of(std::span(node.src, kSources), has_float_rows)) {
    return false;
  }
  const Sizes sizes(node);
  return ggml_is_contiguous(node.src[kState]) &&
         ggml_nelements(node.src[kState]) == sizes.snapshot_floats() &&
         ggml_nelements(&node) == sizes.output_floats() + sizes.snapshots * sizes.snapshot_floats();
}

// A node has no memory yet when the scheduler asks about it.
float* advanced(void* data, int64_t floats) {
  return data == nullptr ? nullptr : static_cast<float*>(data) + floats;
}

deltarule_args with_tokens(deltarule_args args, int64_t first, int64_t count) {
  for (deltarule_tensor* tensor : {&args.q, &args.k, &args.v, &args.g, &args.beta, &args.out}) {
    tensor->data = advanced(tensor->data, first * tensor->stride[1]);
    tensor->shape[1] = count;
  }
  return args;
}

// The first `count` snapshots in the order of their tokens, which is backwards.
deltarule_tensor token_states(const Sizes& sizes, Snapshots snapshots, int64_t count) {
  deltarule_tensor states = dense(advanced(snapshots.data, (count - 1) * snapshots.stride),
                                  {sizes.sequences, count, sizes.heads, sizes.dim, sizes.dim});
  states.stride[0] = states.stride[1];
  states.stride[1] = -snapshots.stride;
  return states;
}

}  // namespace

Snapshots snapshots_in(const ggml_tensor& node) {
  if (!has_known_form(node)) {
    return {};
  }
  const Sizes sizes(node);
  return {advanced(node.data, sizes.output_floats()), sizes.snapshot_floats()};
}

// `token_states` takes every token of a call. So a prompt runs up to its oldest snapshot, and a
// second call steps on from there. Unlike checkpoints, this needs no indices on the device.
Operation::Operation(const ggml_tensor& node, Snapshots snapshots) {
  if (!has_known_form(node)) {
    return;
  }
  const Sizes sizes(node);
  const int64_t kept = std::min(sizes.snapshots, sizes.tokens);
  const int64_t stepped = kept <= 1 ? 0 : kept == sizes.tokens ? kept : kept - 1;
  deltarule_args whole = arguments(node);
  if (stepped < sizes.tokens || stepped == 0) {
    deltarule_args& prompt = calls_[count_++] = with_tokens(whole, 0, sizes.tokens - stepped);
    prompt.final_state = whole.initial_state;
    prompt.final_state.data = advanced(snapshots.data, stepped * snapshots.stride);
    whole.initial_state = prompt.final_state;
  }
  if (stepped > 0) {
    deltarule_args& steps = calls_[count_++] = with_tokens(whole, sizes.tokens - stepped, stepped);
    steps.token_states = token_states(sizes, snapshots, stepped);
  }
}

std::optional<size_t> Operation::plan(const deltarule_context& context) const {
  if (count_ == 0) {
    deltarule_set_last_error("node: expected GATED_DELTA_NET on six f32 tensors, got another form");
    return std::nullopt;
  }
  size_t bytes = 0;
  for (const deltarule_args& call : std::span(calls_.data(), count_)) {
    deltarule_plan plan{};
    plan.struct_size = sizeof plan;
    if (deltarule_plan_forward(&call, &context, &plan) != DELTARULE_OK) {
      return std::nullopt;
    }
    bytes = std::max(bytes, plan.workspace_bytes);
  }
  return bytes;
}

deltarule_status Operation::run(const deltarule_context& context) const {
  for (const deltarule_args& call : std::span(calls_.data(), count_)) {
    if (const deltarule_status status = deltarule_forward(&call, &context)) {
      return status;
    }
  }
  return DELTARULE_OK;
}

}  // namespace deltarule::ggml
