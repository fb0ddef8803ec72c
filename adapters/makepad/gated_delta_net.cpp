// makepad's gated delta net, mapped onto deltarule_forward.
#include <algorithm>
#include <vector>

#include "../common/drop_in.hpp"
#include "api/boundary.hpp"
#include "api/tensor_checks.hpp"
#include "deltarule/makepad.h"

namespace deltarule::detail {
namespace {

// Narrows the first axis to `count` entries: `first`, then every `step`th.
void select(deltarule_tensor& tensor, int64_t first, int64_t step, int64_t count) {
  tensor.data = advanced(static_cast<float*>(tensor.data), first * tensor.stride[0]);
  tensor.stride[0] *= step;
  tensor.shape[0] = count;
}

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
      select(*shared, first / sharers, by_group ? 0 : 1, count);
    }
    for (deltarule_tensor* own :
         {&call.v, &call.g, &call.beta, &call.out, &call.initial_state, &call.final_state}) {
      select(*own, first, by_group ? 1 : sharers, count);
    }
  }
  return calls;
}

cudaError_t as_cuda_error(deltarule_status status) {
  switch (status) {
    case DELTARULE_OK:
      return cudaSuccess;
    case DELTARULE_UNSUPPORTED:
      return cudaErrorNotSupported;
    case DELTARULE_OUT_OF_MEMORY:
      return cudaErrorMemoryAllocation;
    case DELTARULE_DEVICE_ERROR:
      return cudaErrorUnknown;
    default:
      return cudaErrorInvalidValue;
  }
}

}  // namespace
}  // namespace deltarule::detail

using deltarule::View;
namespace detail = deltarule::detail;

cudaError_t makepad_cuda_gated_delta_net_f32(const float* q, const float* k, const float* v,
                                             const float* g, const float* beta, const float* state,
                                             float* dst, uint32_t sv, uint32_t h, uint32_t n_tokens,
                                             uint32_t n_seqs, uint32_t sq1, uint32_t sq2,
                                             uint32_t sq3, uint32_t sv1, uint32_t sv2, uint32_t sv3,
                                             uint32_t sb1, uint32_t sb2, uint32_t sb3,
                                             uint32_t neqk1, uint32_t rq3, uint32_t kda,
                                             cudaStream_t stream) {
  if (sv == 0 || h == 0 || n_seqs == 0) {
    return cudaSuccess;
  }
  return detail::as_cuda_error(detail::at_boundary([&] {
    const int64_t dim = sv;
    DELTARULE_TRY(detail::check_sizes("n_seqs, n_tokens, h, sv", {n_seqs, n_tokens, h, dim, dim}));
    DELTARULE_TRY(detail::check_sizes("n_seqs, sq3", {n_seqs, sq3}));
    DELTARULE_TRY(detail::check_sizes("n_seqs, sv3", {n_seqs, sv3}));
    DELTARULE_TRY(detail::check_sizes("n_seqs, sb3, sv", {n_seqs, sb3, dim}));
    if (rq3 == 0) {
      return detail::invalid("rq3", "1 or more", rq3);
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
        View(detail::advanced(dst, dim * n_seqs * n_tokens * h), {n_seqs, h, dim, dim});

    int device = 0;  // if this fails there is no driver, which the call reports
    static_cast<void>(cudaGetDevice(&device));
    std::vector<deltarule_args> calls = detail::split_shared_keys(args, std::min(rq3, n_seqs));
    return detail::run_drop_in(calls, deltarule::cuda_context(device, stream));
  }));
}
