#include "delta_net.hpp"

#include <algorithm>
#include <string>

#include "../common/drop_in.hpp"

namespace deltarule::adapters::ik {
namespace {

constexpr float kGateCap = 50;
constexpr float kStateLimit = 1e6F;

int64_t stride(size_t elements) { return static_cast<int64_t>(elements); }

void narrow_rows(deltarule_args& args, int axis, int64_t first, int64_t count) {
  for (deltarule_tensor* rows : {&args.q, &args.k, &args.v, &args.g, &args.beta, &args.out}) {
    narrow(*rows, axis, first, count);
  }
}

// One call, or two with snapshots: `token_states` takes every token of a call, so the last token
// gets a call of its own, in place on the state that the first leaves.
class Calls {
 public:
  Calls(const Sizes& sizes, const deltarule_args& whole, Snapshots snapshots)
      : count_(snapshots.first != nullptr && sizes.tokens > 1 ? 2 : 1) {
    auto& [saving, last] = calls_;
    saving = whole;
    if (count_ == 1) {
      return;
    }
    static_cast<void>(plan_forward(whole));  // its strides are safe to multiply once it has passed
    narrow_rows(saving, 1, 0, sizes.tokens - 1);
    saving.token_states = token_states(sizes, snapshots.first, sizes.tokens - 1, snapshots.stride);
    last = whole;
    narrow_rows(last, 1, sizes.tokens - 1, 1);
    last.initial_state = last.final_state;
  }

  std::span<deltarule_args> all() { return {calls_.data(), count_}; }

 private:
  size_t count_;
  std::array<deltarule_args, 2> calls_;
};

// The longest run of value heads from `head` on, of at most `most`, whose q/k heads form a range.
struct HeadRun {
  int64_t first_key, keys, values;

  HeadRun(const Sizes& sizes, int64_t head, int64_t most) {
    const int64_t ratio = sizes.gqa_ratio;
    const int64_t qk_heads = sizes.heads / ratio;
    first_key = sizes.tiled ? head % qk_heads : head / ratio;
    if (sizes.tiled) {
      const bool whole_tiles = first_key == 0 && most >= qk_heads;
      keys = std::min(most, qk_heads - first_key);
      values = whole_tiles ? most / qk_heads * qk_heads : keys;
    } else {
      const bool whole_groups = head % ratio == 0 && most >= ratio;
      keys = whole_groups ? most / ratio : 1;
      values = whole_groups ? keys * ratio : std::min(most, ratio - head % ratio);
    }
  }
};

void run_heads(deltarule_args args, int64_t sequence, int64_t head, const HeadRun& run) {
  narrow_rows(args, 0, sequence, 1);
  for (deltarule_tensor* keys : {&args.q, &args.k}) {
    narrow(*keys, 2, run.first_key, run.keys);
  }
  for (deltarule_tensor* rows : {&args.v, &args.g, &args.beta, &args.out}) {
    narrow(*rows, 2, head, run.values);
  }
  for (deltarule_tensor* states : {&args.initial_state, &args.final_state, &args.token_states}) {
    if (states->dtype != 0) {
      narrow(*states, 0, sequence, 1);
      narrow(*states, states->rank - 3, head, run.values);
    }
  }
  forward(args, cpu_context(/*threads=*/1));
}

}  // namespace

Sizes::Sizes(int64_t head_dim, int64_t n_tokens, int64_t n_heads, int64_t ratio, int repeat_type,
             int64_t n_seqs)
    : dim(head_dim),
      tokens(n_tokens),
      heads(n_heads),
      gqa_ratio(ratio),
      sequences(n_seqs),
      tiled(repeat_type != 0) {
  check_sizes("n_seqs, n_tokens, n_heads, head_dim", {sequences, tokens, heads, dim, dim});
  if (ratio < 1 || heads % ratio != 0) {
    refuse("gqa_ratio", "a divisor of n_heads=" + std::to_string(heads), std::to_string(ratio));
  }
}

deltarule_args gdn(const Sizes& sizes, const Operands& operands, RowStrides v) {
  const int64_t sequences = sizes.sequences;
  const int64_t tokens = sizes.tokens;
  const int64_t heads = sizes.heads;
  const int64_t dim = sizes.dim;
  const int64_t qk_heads = heads / sizes.gqa_ratio;
  const auto head_major = [&](const float* data) {
    return View(data, {sequences, tokens, qk_heads, dim},
                {qk_heads * tokens * dim, dim, tokens * dim, 1});
  };
  Args args(head_major(operands.q), head_major(operands.k),
            View(operands.v, {sequences, tokens, heads, dim},
                 {stride(v[2]), stride(v[0]), stride(v[1]), 1}),
            View(operands.out, {sequences, tokens, heads, dim}));
  args.g = View(operands.g, {sequences, tokens, heads});
  args.beta = View(operands.beta, {sequences, tokens, heads});
  args.beta_activation = DELTARULE_BETA_SIGMOID;
  args.head_mapping = sizes.tiled ? DELTARULE_HEADS_TILED : DELTARULE_HEADS_GROUPED;
  args.set_gate_cap(kGateCap);
  args.set_state_limit(kStateLimit);
  args.initial_state = View(operands.state_in, {sequences, heads, dim, dim});
  args.final_state = View(operands.state_out, {sequences, heads, dim, dim});
  return args;
}

deltarule_args kda(const Sizes& sizes, const Operands& operands, RowStrides v, DecayStrides g,
                   RowStrides beta) {
  deltarule_args args = gdn(sizes, operands, v);
  args.g = View(operands.g, {sizes.sequences, sizes.tokens, sizes.heads, sizes.dim},
                {stride(g[3]), stride(g[0]), stride(g[2]), stride(g[1])});
  args.beta = View(operands.beta, {sizes.sequences, sizes.tokens, sizes.heads},
                   {stride(beta[2]), stride(beta[0]), stride(beta[1])});
  return args;
}

deltarule_tensor token_states(const Sizes& sizes, float* first, int64_t count, int64_t stride) {
  const int64_t matrix = sizes.dim * sizes.dim;
  return View(first, {sizes.sequences, count, sizes.heads, sizes.dim, sizes.dim},
              {sizes.heads * matrix, stride, matrix, sizes.dim, 1});
}

void run(const Sizes& sizes, const deltarule_args& args, Snapshots snapshots,
         const deltarule_context* context) {
  run_drop_in(Calls(sizes, args, snapshots).all(), context);
}

void run_share(const Sizes& sizes, const deltarule_args& args, Snapshots snapshots, int ith,
               int nth) {
  if (ith < 0 || ith >= nth) {
    refuse("ith", "an index below nth=" + std::to_string(nth), std::to_string(ith));
  }
  // Only the whole shows an overlap between two threads' heads.
  Calls calls(sizes, args, snapshots);
  for (const deltarule_args& call : calls.all()) {
    static_cast<void>(plan_forward(call));
  }
  const int64_t total = sizes.sequences * sizes.heads;
  const int64_t share = (total + nth - 1) / nth;
  const int64_t end = std::min(total, (ith + 1) * share);
  for (int64_t next = ith * share; next < end;) {
    const int64_t head = next % sizes.heads;
    const HeadRun run(sizes, head, std::min(end - next, sizes.heads - head));
    for (const deltarule_args& call : calls.all()) {
      run_heads(call, next / sizes.heads, head, run);
    }
    next += run.values;
  }
}

}  // namespace deltarule::adapters::ik
