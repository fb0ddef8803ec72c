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
 *     q, k          [n_seqs, n_heads / gqa_ratio, n_tokens, D]
 *     v             [n_seqs, n_heads, n_tokens, D], by the element strides vnb3, vnb2, vnb1
 *     g, beta       [n_seqs, n_tokens, n_heads]; g is capped at 50, beta goes through a sigmoid
 *     state_in      [n_seqs, n_heads, K, V], clamped to +-1e6 after each token
 *     dst           [n_seqs, n_tokens, n_heads, D]
 *     state_out     as state_in, and may be it
 *     saved_states  null, or [n_tokens - 1, n_seqs, n_heads, K, V]: after all tokens but the last
 *
 * repeat_type 0 groups the heads; any other value tiles them. As there, `cc` changes nothing. */
DELTARULE_API deltarule_status deltarule_ik_gdn_f32(
    const float* q, const float* k, const float* v, const float* g, const float* beta,
    const float* state_in, float* dst, float* state_out, float* saved_states, int64_t head_dim,
    int64_t n_tokens, int64_t n_heads, int64_t gqa_ratio, int repeat_type, int64_t n_seqs,
    size_t vnb1, size_t vnb2, size_t vnb3, int device_id, int cc, void* stream);

/* Its `kda_f32_cuda`, on the current device. As above, except for:
 *
 *     g     [n_seqs, n_heads, D, n_tokens], by the element strides gnb3 to gnb0; gnb1 is 1
 *     beta  [n_seqs, n_heads, n_tokens], by bnb3 to bnb1 */
DELTARULE_API deltarule_status deltarule_ik_kda_f32(
    const float* q, const float* k, const float* v, const float* g, const float* beta,
    const float* state_in, float* dst, float* state_out, float* saved_states, int32_t head_dim,
    int32_t n_tokens, int32_t n_heads, int32_t gqa_ratio, int32_t repeat_type, int32_t n_seqs,
    size_t vnb1, size_t vnb2, size_t vnb3, size_t gnb0, size_t gnb1, size_t gnb2, size_t gnb3,
    size_t bnb1, size_t bnb2, size_t bnb3, void* stream);

/* Its CPU kernel `iqk_fused_delta_net`. Each of `nth` threads calls it, and computes its own share
 * of the heads. Saved states lie `state_step_stride` elements apart. */
DELTARULE_API deltarule_status deltarule_ik_gdn_f32_cpu(
    int head_dim, int n_heads, int gqa_ratio, int repeat_type, int n_tokens, int n_seqs,
    size_t vnb1, size_t vnb2, size_t vnb3, const float* q, const float* k, const float* v,
    const float* g, const float* beta, const float* state_in, float* out, float* state_out,
    float* saved_states, int state_step_stride, int ith, int nth);

/* Its CPU kernel `iqk_kda`, in the same way. As there, the strides of v, g and beta count bytes. */
DELTARULE_API deltarule_status deltarule_ik_kda_f32_cpu(
    int head_dim, int n_heads, int gqa_ratio, int repeat_type, int n_tokens, int n_seqs,
    size_t vnb1, size_t vnb2, size_t vnb3, const size_t gnb[4], const size_t bnb[4], const float* q,
    const float* k, const float* v, const float* g, const float* beta, const float* state_in,
    float* out, float* state_out, float* saved_states, int state_step_stride, int ith, int nth);

/* `delta_net_f32_cuda` in the trees where it takes `save_all_states`. `dst` is the output, then the
 * final state; with save_all_states, the states [n_tokens, n_seqs, n_heads, K, V] in its place. */
DELTARULE_API deltarule_status deltarule_ik_delta_net_f32(
    const float* q, const float* k, const float* v, const float* g, const float* beta,
    const float* state_in, float* dst, int64_t head_dim, int64_t n_tokens, int64_t n_heads,
    int64_t gqa_ratio, int repeat_type, int64_t n_seqs, int save_all_states, size_t vnb1,
    size_t vnb2, size_t vnb3, int device_id, int cc, void* stream);

/* The same on the CPU, in one call. `context` gives the threads, and may be null. */
DELTARULE_API deltarule_status deltarule_ik_delta_net_f32_cpu(
    const float* q, const float* k, const float* v, const float* g, const float* beta,
    const float* state_in, float* dst, int64_t head_dim, int64_t n_tokens, int64_t n_heads,
    int64_t gqa_ratio, int repeat_type, int64_t n_seqs, int save_all_states, size_t vnb1,
    size_t vnb2, size_t vnb3, const deltarule_context* context);

/* makepad's gated delta net, on the device that `context` names. K = V = sv, and strides count
 * elements: 1 is the head's, 2 the token's and 3 the sequence's.
 *
 *     q, k   neqk1 grouped heads, strides sq*; sequence n reads theirs at n / rq3
 *     v      h heads, strides sv*
 *     beta   a scalar for each head, strides sb*
 *     g      as beta; with `kda`, sv channels at sv times beta's offset
 *     state  [n_seqs, h, V, K]
 *     dst    the output [n_seqs, n_tokens, h, sv], then the final state */
DELTARULE_API deltarule_status deltarule_makepad_gated_delta_net_f32(
    const deltarule_context* context, const float* q, const float* k, const float* v,
    const float* g, const float* beta, const float* state, float* dst, uint32_t sv, uint32_t h,
    uint32_t n_tokens, uint32_t n_seqs, uint32_t sq1, uint32_t sq2, uint32_t sq3, uint32_t sv1,
    uint32_t sv2, uint32_t sv3, uint32_t sb1, uint32_t sb2, uint32_t sb3, uint32_t neqk1,
    uint32_t rq3, uint32_t kda);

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
