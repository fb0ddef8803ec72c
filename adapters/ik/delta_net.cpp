// ik_llama.cpp's delta net, mapped onto deltarule_forward.
#include "../common/drop_in.hpp"
#include "api/boundary.hpp"
#include "api/tensor_checks.hpp"
#include "deltarule/drop_ins.h"

namespace deltarule::detail {
namespace {

constexpr float kGateCap = 50;
constexpr float kStateLimit = 1e6F;

struct DeltaNet {
  const float *q, *k, *v, *g, *beta, *state_in;
  float* dst;
  int64_t dim, tokens, heads, gqa_ratio;
  int repeat_type;
  int64_t sequences;
  int save_all_states;
  size_t v_token_stride, v_head_stride, v_sequence_stride;
};

deltarule_args describe(const DeltaNet& net) {
  const int64_t sequences = net.sequences;
  const int64_t tokens = net.tokens;
  const int64_t heads = net.heads;
  const int64_t dim = net.dim;
  const int64_t qk_heads = heads / net.gqa_ratio;
  const auto head_major = [&](const float* data) {
    return View(data, {sequences, tokens, qk_heads, dim},
                {qk_heads * tokens * dim, dim, tokens * dim, 1});
  };
  const View v(
      net.v, {sequences, tokens, heads, dim},
      {static_cast<int64_t>(net.v_sequence_stride), static_cast<int64_t>(net.v_token_stride),
       static_cast<int64_t>(net.v_head_stride), 1});
  Args args(head_major(net.q), head_major(net.k), v,
            View(net.dst, {sequences, tokens, heads, dim}));
  args.g = View(net.g, {sequences, tokens, heads});
  args.beta = View(net.beta, {sequences, tokens, heads});
  args.beta_activation = DELTARULE_BETA_SIGMOID;
  args.head_mapping = net.repeat_type == 0 ? DELTARULE_HEADS_GROUPED : DELTARULE_HEADS_TILED;
  args.set_gate_cap(kGateCap);
  args.set_state_limit(kStateLimit);

  args.initial_state = View(net.state_in, {sequences, heads, dim, dim});
  float* states = advanced(net.dst, sequences * tokens * heads * dim);
  if (net.save_all_states != 0) {
    const int64_t per_sequence = heads * dim * dim;
    args.token_states = View(states, {sequences, tokens, heads, dim, dim},
                             {per_sequence, sequences * per_sequence, dim * dim, dim, 1});
  } else {
    args.final_state = View(states, {sequences, heads, dim, dim});
  }
  return args;
}

Status run(const DeltaNet& net, const deltarule_context& context) {
  DELTARULE_TRY(check_sizes("n_seqs, n_tokens, n_heads, head_dim",
                            {net.sequences, net.tokens, net.heads, net.dim, net.dim}));
  if (net.gqa_ratio < 1 || net.heads % net.gqa_ratio != 0) {
    return invalid("gqa_ratio", "a divisor of n_heads=" + std::to_string(net.heads), net.gqa_ratio);
  }
  deltarule_args args = describe(net);
  return run_drop_in({&args, 1}, context);
}

}  // namespace
}  // namespace deltarule::detail

namespace detail = deltarule::detail;

deltarule_status deltarule_ik_delta_net_f32(const float* q, const float* k, const float* v,
                                            const float* g, const float* beta,
                                            const float* state_in, float* dst, int64_t head_dim,
                                            int64_t n_tokens, int64_t n_heads, int64_t gqa_ratio,
                                            int repeat_type, int64_t n_seqs, int save_all_states,
                                            size_t vnb1, size_t vnb2, size_t vnb3, int device_id,
                                            int /*cc*/, void* stream) {
  return detail::at_boundary([&] {
    return detail::run({q, k, v, g, beta, state_in, dst, head_dim, n_tokens, n_heads, gqa_ratio,
                        repeat_type, n_seqs, save_all_states, vnb1, vnb2, vnb3},
                       deltarule::cuda_context(device_id, stream));
  });
}

deltarule_status deltarule_ik_delta_net_f32_cpu(const float* q, const float* k, const float* v,
                                                const float* g, const float* beta,
                                                const float* state_in, float* dst, int64_t head_dim,
                                                int64_t n_tokens, int64_t n_heads,
                                                int64_t gqa_ratio, int repeat_type, int64_t n_seqs,
                                                int save_all_states, size_t vnb1, size_t vnb2,
                                                size_t vnb3, const deltarule_context* context) {
  return detail::at_boundary([&] {
    deltarule_context checked;
    DELTARULE_TRY(detail::read_context(context, checked));
    if (checked.device != DELTARULE_CPU) {
      return detail::invalid("context.device", "the CPU", "CUDA");
    }
    return detail::run({q, k, v, g, beta, state_in, dst, head_dim, n_tokens, n_heads, gqa_ratio,
                        repeat_type, n_seqs, save_all_states, vnb1, vnb2, vnb3},
                       checked);
  });
}
