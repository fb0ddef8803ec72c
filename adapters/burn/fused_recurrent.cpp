// burn-gdn2's interface, mapped onto deltarule_forward.
#include "../common/drop_in.hpp"
#include "deltarule/drop_ins.h"

using deltarule::View;
namespace adapters = deltarule::adapters;

deltarule_status deltarule_burn_fused_recurrent(const deltarule_context* context, const float* q,
                                                const float* k, const float* v, const float* g,
                                                const float* b, const float* w, float* out,
                                                float* state, float scale, uint32_t n_batch,
                                                uint32_t n_heads_q, uint32_t n_tokens,
                                                uint32_t dim_k, uint32_t dim_v, uint32_t hv) {
  return adapters::status_of([&] {
    adapters::check_sizes("n_batch, n_heads_q, n_tokens, dim_k",
                          {n_batch, n_heads_q, n_tokens, dim_k});
    adapters::check_sizes("n_batch, hv, n_tokens, dim_v", {n_batch, hv, n_tokens, dim_v});

    const auto head_major = [&](auto* data, int64_t heads, int64_t dim) {
      return View(data, {n_batch, n_tokens, heads, dim},
                  {heads * n_tokens * dim, dim, n_tokens * dim, 1});
    };
    deltarule::Args args(head_major(q, n_heads_q, dim_k), head_major(k, n_heads_q, dim_k),
                         head_major(v, hv, dim_v), head_major(out, hv, dim_v));
    args.g = head_major(g, n_heads_q, dim_k);
    args.beta = head_major(b, n_heads_q, dim_k);
    args.w = head_major(w, hv, dim_v);
    args.initial_state = args.final_state = View(state, {n_batch, hv, dim_k, dim_v});
    args.set_scale(scale);
    deltarule_args call = args;
    adapters::run_drop_in({&call, 1}, context);
  });
}
