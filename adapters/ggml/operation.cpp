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

deltarule_tensor dense(void* data, deltarule_dtype dtype, std::initializer_list<int64_t> shape) {
  deltarule_tensor tensor{data, dtype, static_cast<int32_t>(shape.size()), {}, {}};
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

deltarule_tensor snapshots(const ggml_tensor& node, int64_t count) {
  const Sizes sizes(node);
  float* first =
      node.data == nullptr ? nullptr : static_cast<float*>(node.data) + sizes.output_floats();
  return dense(first, DELTARULE_F32, {count * sizes.sequences, sizes.heads, sizes.dim, sizes.dim});
}

deltarule_args arguments(const ggml_tensor& node) {
  const Sizes sizes(node);
  deltarule_args args{};
  args.struct_size = sizeof args;
  args.q = rows(*node.src[kQuery], sizes.sequences);
  args.k = rows(*node.src[kKey], sizes.sequences);
  args.v = rows(*node.src[kValue], sizes.sequences);
  args.g = rows(*node.src[kGate], sizes.sequences, node.src[kGate]->ne[0] > 1);
  args.beta = rows(*node.src[kBeta], sizes.sequences, false);
  args.out =
      dense(node.data, DELTARULE_F32, {sizes.sequences, sizes.tokens, sizes.heads, sizes.dim});
  args.initial_state = dense(node.src[kState]->data, DELTARULE_F32,
                             {sizes.sequences, sizes.heads, sizes.dim, sizes.dim});
  args.final_state = snapshots(node, 1);
  args.head_mapping = DELTARULE_HEADS_TILED;
  args.state_layout = DELTARULE_STATE_VK;
  return args;
}

bool has_float_rows(const ggml_tensor* source) {
  return source != nullptr && source->type == GGML_TYPE_F32 && ggml_is_contiguous_rows(source);
}

}  // namespace

bool supports(const ggml_tensor& node) {
  if (node.op != GGML_OP_GATED_DELTA_NET || node.src[kSources] != nullptr ||
      !std::ranges::all_of(std::span(node.src, kSources), has_float_rows)) {
    return false;
  }
  const Sizes sizes(node);
  if (!ggml_is_contiguous(node.src[kState]) ||
      ggml_nelements(node.src[kState]) != sizes.snapshot_floats() ||
      ggml_nelements(&node) != sizes.output_floats() + sizes.snapshots * sizes.snapshot_floats()) {
    return false;
  }
  const deltarule_args args = arguments(node);
  deltarule_plan plan{};
  plan.struct_size = sizeof plan;
  return deltarule_plan_forward(&args, nullptr, &plan) == DELTARULE_OK;
}

// The earlier snapshots are checkpoints, in the pool that follows the final states.
void Runner::ask_for_snapshots(const ggml_tensor& node, deltarule_args& args) {
  const Sizes sizes(node);
  const int64_t count = std::min(sizes.snapshots, sizes.tokens) - 1;
  if (count <= 0) {
    return;
  }
  snapshot_positions_.clear();
  snapshot_slots_.clear();
  for (int64_t sequence = 0; sequence < sizes.sequences; ++sequence) {
    for (int64_t tokens_back = count; tokens_back > 0; --tokens_back) {
      snapshot_positions_.push_back(sizes.tokens - tokens_back);
      snapshot_slots_.push_back((tokens_back - 1) * sizes.sequences + sequence);
    }
  }
  args.checkpoints = snapshots(node, count);
  args.checkpoints.data = static_cast<float*>(args.checkpoints.data) + sizes.snapshot_floats();
  args.checkpoint_positions =
      dense(snapshot_positions_.data(), DELTARULE_I64, {sizes.sequences, count});
  args.checkpoint_slots = dense(snapshot_slots_.data(), DELTARULE_I64, {sizes.sequences, count});
}

deltarule_status Runner::run(const ggml_tensor& node, int threads) {
  deltarule_args args = arguments(node);
  ask_for_snapshots(node, args);
  deltarule_context context{};
  context.struct_size = sizeof context;
  context.threads = threads;
  return deltarule_forward(&args, &context);
}

}  // namespace deltarule::ggml
