/* Replacements for other projects' kernels, with their arguments and layouts. All data is fp32.
 *
 * These signatures have no workspace. When a GPU call needs one, it is allocated and freed in the
 * order of the caller's stream, so the call still does not synchronise and can be captured.
 */
#ifndef DELTARULE_DROP_INS_H
#define DELTARULE_DROP_INS_H

#include "deltarule/deltarule.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ik_llama.cpp's `delta_net_f32_cuda`. With D = head_dim:
 *
 *     q, k      [n_seqs, n_heads / gqa_ratio, n_tokens, D]
 *     v         [n_seqs, n_heads, n_tokens, D], by the element strides vnb3, vnb2, vnb1
 *     g, beta   [n_seqs, n_tokens, n_heads]; g is capped at 50, and beta goes through a sigmoid
 *     state_in  [n_seqs, n_heads, K, V], clamped to +-1e6 after each token
 *     dst       the output [n_seqs, n_tokens, n_heads, D], then the final state; with
 *               save_all_states, the states [n_tokens, n_seqs, n_heads, K, V] in its place
 *
 * repeat_type 0 groups the heads; any other value tiles them. `cc` is not used. */
DELTARULE_API deltarule_status deltarule_ik_delta_net_f32(
    const float* q, const float* k, const float* v, const float* g, const float* beta,
    const float* state_in, float* dst, int64_t head_dim, int64_t n_tokens, int64_t n_heads,
    int64_t gqa_ratio, int repeat_type, int64_t n_seqs, int save_all_states, size_t vnb1,
    size_t vnb2, size_t vnb3, int device_id, int cc, void* stream);

/* The same on the CPU. `context` gives the threads, and may be null. */
DELTARULE_API deltarule_status deltarule_ik_delta_net_f32_cpu(
    const float* q, const float* k, const float* v, const float* g, const float* beta,
    const float* state_in, float* dst, int64_t head_dim, int64_t n_tokens, int64_t n_heads,
    int64_t gqa_ratio, int repeat_type, int64_t n_seqs, int save_all_states, size_t vnb1,
    size_t vnb2, size_t vnb3, const deltarule_context* context);

/* burn-gdn2's `launch_fused_recurrent`, with a context for its client.
 *
 *     q, k, g, b  [n_batch, n_heads_q, n_tokens, dim_k]
 *     v, w, out   [n_batch, hv, n_tokens, dim_v]
 *     state       [n_batch, hv, dim_k, dim_v], updated in place
 *
 * This is GDN-2 as deltarule.h defines it. burn-gdn2 0.1.0 decays by value column and reads before
 * it writes, so its results differ. */
DELTARULE_API deltarule_status deltarule_burn_fused_recurrent(
    const deltarule_context* context, const float* q, const float* k, const float* v,
    const float* g, const float* b, const float* w, float* out, float* state, float scale,
    uint32_t n_batch, uint32_t n_heads_q, uint32_t n_tokens, uint32_t dim_k, uint32_t dim_v,
    uint32_t hv);

#ifdef __cplusplus
}
#endif

#endif
