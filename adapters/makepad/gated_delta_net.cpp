// makepad's gated delta net, mapped onto deltarule_forward.
#include <algorithm>
#include <vector>

#include "../common/drop_in.hpp"
#include "deltarule/drop_ins.h"

namespace deltarule::adapters {
namespace {

int64_t ceil_div(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Sequence n reads q and k at n / sharers, which no stride expresses. It holds within a group of
// sharers (stride 0) and across groups at one place in each, so split whichever way is fewer calls.
std::vector<deltarule_args> split_shared_keys(const deltarule_args& whole, int64_t sharers) {
  const int64_t sequences = whole.v.shape[0];
  const int64_t groups = ceil_div(sequences, sharers);
  const bool by_group = groups < sharers;
  std::vector<deltarule_args> calls(by_group ? groups : sharers, whole);
  for (int64_t index = 0; index < std::ssize(calls); ++index) {
    deltarule_args& call = calls[index];
    const int64_t first = by_group ? index * sharers : index;
    const int64_t count =
        by_group ? std::min(sharers, sequences - first) : ceil_div(sequences - first, sharers);
    for (deltarule_tensor* shared : {&call.q, &call.k}) {
      narrow(*shared, 0, first / sharers, count, by_group ? 0 : 1);
    }
    for (deltarule_tensor* own :
         {&call.v, &call.g, &call.beta, &call.out, &call.initial_state, &call.final_state}) {
      narrow(*own, 0, first, count, by_group ? 1 : sharers);
    }
  }
  return calls;
}

}  // namespace
}  // namespace deltarule::adapters

using deltarule::View;
namespace adapters = deltarule::adapters;

deltarule_status deltarule_makepad_gated_delta_net_f32(
    const deltarule_context* context, const float* q, const float* k, const float* v,
    const float* g, const float* beta, const float* state, float* dst, uint32_t sv, uint32_t h,
    uint32_t n_tokens, uint32_t n_seqs, uint32_t sq1, uint32_t sq2, uint32_t sq3, uint32_t sv1,
    uint32_t sv2, uint32_t sv3, uint32_t sb1, uint32_t sb2, uint32_t sb3, uint32_t neqk1,
    uint32_t rq3, uint32_t kda) {
  if (sv == 0 || h == 0 || n_seqs == 0) {
    return DELTARULE_OK;
  }
  return adapters::status_of([&] {
    const int64_t dim = sv;
    adapters::check_sizes("n_seqs, n_tokens, h, sv", {n_seqs, n_tokens, h, dim, dim});
    adapters::check_sizes("n_seqs, sq3", {n_seqs, sq3});
    adapters::check_sizes("n_seqs, sv3", {n_seqs, sv3});
    adapters::check_sizes("n_seqs, sb3, sv", {n_seqs, sb3, dim});
    if (rq3 == 0) {
      adapters::refuse("rq3", "1 or more", "0");
    }
    if (neqk1 == 0 || h % neqk1 != 0) {
      adapters::refuse("neqk1", "a divisor of h=" + std::to_string(h), std::to_string(neqk1));
    }
    deltarule::Args args(View(q, {n_seqs, n_tokens, neqk1, dim}, {sq3, sq2, sq1, 1}),
                         View(k, {n_seqs, n_tokens, neqk1, dim}, {sq3, sq2, sq1, 1}),
                         View(v, {n_seqs, n_tokens, h, dim}, {sv3, sv2, sv1, 1}),
                         View(dst, {n_seqs, n_tokens, h, dim}));
    args.beta = View(beta, {n_seqs, n_tokens, h}, {sb3, sb2, sb1});
    if (kda != 0) {
      args.g = View(g, {n_seqs, n_tokens, h, dim}, {sb3 * dim, sb2 * dim, sb1 * dim, 1});
    } else {
      args.g = View(g, {n_seqs, n_tokens, h}, {sb3, sb2, sb1});
    }
    args.state_layout = DELTARULE_STATE_VK;
    args.initial_state = View(state, {n_seqs, h, dim, dim});
    args.final_state =
        View(adapters::advanced(dst, dim * n_seqs * n_tokens * h), {n_seqs, h, dim, dim});

    std::vector<deltarule_args> calls = adapters::split_shared_keys(args, std::min(rq3, n_seqs));
    adapters::run_drop_in(calls, context);
  });
}
