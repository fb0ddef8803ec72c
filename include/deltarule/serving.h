/* deltarule for inference engines: speculative verify, the token log, and the rest of the layer.
 * The structs follow the rules of deltarule.h, and so do the names of the axes. */
#ifndef DELTARULE_SERVING_H
#define DELTARULE_SERVING_H

#include "deltarule/deltarule.h"

/* The most tokens in a tree of drafts, and in a log. */
#define DELTARULE_MAX_DRAFTS 32
#define DELTARULE_MAX_CONV_WIDTH 4

#ifdef __cplusplus
extern "C" {
#endif

typedef enum deltarule_log_mode {
  DELTARULE_LOG_VERIFY = 0, /* the tokens are drafts: the next call says which of them count */
  DELTARULE_LOG_DECODE = 1, /* the tokens are final; the state is written when they fill the log */
  DELTARULE_LOG_FLUSH = 2   /* nothing is logged: the slots that the call uses end up to date */
} deltarule_log_mode;

/* Drafts are kept either as a state each (`deltarule_args.token_states`), or in a log. */
typedef struct deltarule_drafts {
  uint32_t struct_size;
  int32_t log_mode; /* deltarule_log_mode */

  /* Absent (a chain) or [N, D], i32 or i64: token t follows the earlier token `parents[n][t]`, or
   * the starting state if that is -1. Token 0 follows the starting state, whatever its entry. */
  deltarule_tensor parents;

  /* [N], i32 or i64: 1 + the index of the last accepted token of the sequence's previous drafts,
   * which for a chain is their count. With a log, that token and its ancestors become final; the
   * entry is ignored if the slot holds no drafts. Without a log, the sequence starts from that
   * token's state in `token_states`, and `initial_state` is absent. */
  deltarule_tensor accepted;

  /* Absent or [slots, HV, deltarule_log_floats()], f32, with rows aligned to 16 bytes: each slot's
   * recent tokens, in a form private to this version of the library. Zeros are an empty log.
   *
   * A slot's state lags behind its log, so pass the log to every call on that pool. It takes the
   * tokens of sequences that fit its capacity and update their slot in place, if the call has no
   * `write_slots`, `token_states`, `checkpoints` or `state_limit`. Any other sequence's tokens are
   * final: the slot that it reads is flushed first, and those that it writes are cleared. */
  deltarule_tensor log;
  /* The pool that the log belongs to. Absent: the first of the call's states that is present. */
  deltarule_tensor log_pool;
} deltarule_drafts;

typedef enum deltarule_norm_activation {
  DELTARULE_NORM_SILU = 0,
  DELTARULE_NORM_SIGMOID = 1
} deltarule_norm_activation;

/* What a layer does around the recurrence. Either half may be absent. Weights take any float type.
 * The C = 2 H K + HV V channels are q's, then k's, then v's. */
typedef struct deltarule_layer {
  uint32_t struct_size;
  int32_t norm_activation; /* deltarule_norm_activation */

  /* q, k and v become silu(bias + sum over i of weight[i] * x[t - W + 1 + i]). */
  deltarule_tensor conv_weight; /* [C, W], any strides */
  deltarule_tensor conv_bias;   /* absent (0) or [C] */
  /* [slots, C, L], any strides and float type, L from W - 1 to DELTARULE_MAX_CONV_WIDTH: the last
   * L inputs, oldest first. It is read at the slot where `initial_state` is, and written at the
   * slot where `final_state` is. Absent: the inputs before a sequence are zeros. */
  deltarule_tensor conv_state;

  /* out becomes out / sqrt(mean(out * out) + norm_epsilon) * norm_weight * activation(norm_gate),
   * where the mean is over one head's V channels. */
  deltarule_tensor norm_gate;   /* [B, T, HV, V]; f32 or q's type */
  deltarule_tensor norm_weight; /* absent (1) or [V] */
  double norm_epsilon;          /* 0 means 1e-6 */
} deltarule_layer;

typedef struct deltarule_flush_args {
  uint32_t struct_size;
  uint32_t flags; /* 0 or DELTARULE_HAS_PADDING_SLOT */

  deltarule_tensor state;    /* the pool, [slots, HV, K, V] (see `state_layout`) */
  deltarule_tensor log;      /* its log */
  deltarule_tensor slots;    /* [N], i32 or i64, all different; absent: every slot in order */
  deltarule_tensor accepted; /* [N]: needed for the slots that hold drafts */
  deltarule_tensor faults;   /* as in deltarule_args */

  int64_t padding_slot;
  int32_t state_layout; /* deltarule_state_layout; where K == V, the log's own record counts */
  int32_t reserved;
} deltarule_flush_args;

/* The last axis of a log with room for `capacity` tokens; 0 if an argument is out of range. */
DELTARULE_API int64_t deltarule_log_floats(int32_t key_dim, int32_t value_dim, int32_t capacity);

/* Brings slots up to date and empties their logs. Call it before anything but a call with that log
 * reads, copies or overwrites them. It needs no workspace, and a CUDA graph can capture it. */
DELTARULE_API deltarule_status deltarule_flush_log(const deltarule_flush_args* args,
                                                   const deltarule_context* context);

/* As deltarule_check_indices(), for `slots` and `accepted`. */
DELTARULE_API deltarule_status deltarule_check_flush_indices(const deltarule_flush_args* args);

#ifdef __cplusplus
}
#endif

#endif
