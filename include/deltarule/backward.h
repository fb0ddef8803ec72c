/* The gradients of deltarule_forward. */
#ifndef DELTARULE_BACKWARD_H
#define DELTARULE_BACKWARD_H

#include "deltarule/deltarule.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The gradient of a loss with respect to the field of deltarule_args that has the same name. Each
 * has that field's shape, and strides of its own. */
typedef struct deltarule_gradients {
  uint32_t struct_size;
  uint32_t reserved;

  /* Read. */
  deltarule_tensor out;         /* q's type */
  deltarule_tensor final_state; /* absent (zero), f32 or bf16 */

  /* Overwritten, each in its argument's type. Absent: not wanted. Rows outside every sequence get
   * zero, and a faulty sequence what deltarule_fault says. A gate that several value heads share
   * gets the sum over them. */
  deltarule_tensor q;
  deltarule_tensor k;
  deltarule_tensor v;
  deltarule_tensor g;
  deltarule_tensor beta;
  deltarule_tensor w;
  deltarule_tensor a_log;
  deltarule_tensor dt_bias;
  /* f32 or bf16, whether or not the forward had an initial state. Alone, it costs far less. */
  deltarule_tensor initial_state;

  /* For the fields of deltarule_layer. Overwritten, as above. */
  deltarule_tensor conv_weight;
  deltarule_tensor conv_bias;
  deltarule_tensor conv_state; /* of the starting history; zero without an initial state */
  deltarule_tensor norm_gate;
  deltarule_tensor norm_weight;
  /* Read: absent (zero), or that of the history which the forward left. Any float type. */
  deltarule_tensor final_conv_state;
  /* Read: absent, or what deltarule_forward_saving left for these same `args`. */
  deltarule_tensor saved;
} deltarule_gradients;

/* deltarule_forward, for a layer whose backward will follow. On a GPU, it leaves in `saved` what
 * that would otherwise compute again, in a form private to this version of the library. A CPU call
 * neither writes nor reads it. What deltarule_backward refuses, this refuses too.
 *
 * `saved` is one contiguous axis in q's type. It has as many elements as q, k and v together if the
 * layer has a convolution, as many more as `out` if it has a norm, and as many more as `g` if that
 * is per channel and has an activation, and q is bf16. */
DELTARULE_API deltarule_status deltarule_forward_saving(const deltarule_args* args,
                                                        const deltarule_tensor* saved,
                                                        const deltarule_context* context);
DELTARULE_API deltarule_status deltarule_plan_forward_saving(const deltarule_args* args,
                                                             const deltarule_tensor* saved,
                                                             const deltarule_context* context,
                                                             deltarule_plan* plan);

/* Checks the arguments, and says which kernel would run and how much workspace it needs. */
DELTARULE_API deltarule_status deltarule_plan_backward(const deltarule_args* args,
                                                       const deltarule_gradients* gradients,
                                                       const deltarule_context* context,
                                                       deltarule_plan* plan);

/* `args` are the forward's. The states between are computed again, so nothing else need be kept:
 * `args.out` and `args.final_state` are not read and may be absent. Slots, token states,
 * checkpoints, drafts and the state limit are refused.
 *
 * The layer's `conv_state` is [N, C, L], the history that the forward started from. A forward with
 * both states overwrites that, so keep a copy, and pass it here with `args.final_state` absent.
 *
 * Every run gives the same bits. A refused call has written nothing. A CUDA call only enqueues
 * work: it does not allocate or synchronise, and a CUDA graph can capture it. */
DELTARULE_API deltarule_status deltarule_backward(const deltarule_args* args,
                                                  const deltarule_gradients* gradients,
                                                  const deltarule_context* context);

#ifdef __cplusplus
}
#endif

#endif
