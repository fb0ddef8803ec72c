"""SGLang 1.0.1's decode, verify and prefill functions (`sglang.kernels.ops.attention`).

States are [slots, HV, V, K]. A negative slot is padding: it gives zero output and touches no state.
None of the functions has a gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deltarule import _eager
from deltarule._api import plan
from deltarule.compat import _engines
from deltarule.compat._chunk_states import chunk_checkpoints, one_checkpoint, sequence_lengths
from deltarule.compat._engines import CHUNK_SIZE, per_sequence, per_token
from deltarule.compat._fla_call import refuse, require_rank

__all__ = [
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_recurrent_kda_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
]


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor | None,
    initial_state_indices: Tensor | None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
    lower_bound: float | None = None,
    disable_state_update: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
    cache_ring: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    ring_indices: Tensor | None = None,
    match_cutedsl_decode: bool = False,
    round_beta_to_input_dtype: bool = False,
    u_states_buffer: Tensor | None = None,
    k_states_buffer: Tensor | None = None,
    g_states_buffer: Tensor | None = None,
) -> Tensor:
    """Decode or verify from the raw gates `a` and `b`. Returns the output.

    Verify sets `disable_state_update`, and gets the state after each draft in
    `intermediate_states_buffer` [slots, D, HV, V, K]. `retrieve_parent_token` [N, D] makes the
    drafts a tree. SGLang's own logs of drafts (`cache_ring`, `u_states_buffer`) are refused.
    """
    if cache_ring or u_states_buffer is not None:
        name = "cache_ring" if cache_ring else "u_states_buffer"
        raise refuse(name, "it unset (see deltarule.new_log for our log of drafts)", "it set")
    if match_cutedsl_decode:
        raise refuse("match_cutedsl_decode", "False, since our bits are our own", "True")
    _engines.require_batch(q, v)
    a = per_token(a, "a", v, q.shape[3]) if is_kda else per_token(a, "a", v)
    softplus = softplus_beta, softplus_threshold
    g, options = _engines.raw_decay(a, A_log, dt_bias, lower_bound, softplus)
    b = per_token(b, "b", v)
    if round_beta_to_input_dtype:
        b = b.sigmoid()
    else:
        options["beta_activation"] = "sigmoid"
    options |= {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel}
    slots = per_sequence(initial_state_indices, q, cu_seqlens)
    options |= _pool(initial_state_source, slots, updated=not disable_state_update)
    if intermediate_states_buffer is not None:
        options["token_states"] = intermediate_states_buffer
        options["token_slots"] = per_sequence(intermediate_state_indices, q, cu_seqlens)
    if retrieve_parent_token is not None:
        options["parents"] = per_sequence(retrieve_parent_token, q, cu_seqlens)
    return _engines.run((q, k, v, g, b), options)[0]


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decodes `mixed_qkv` [B, 2 H K + HV V] into `out` [B, 1, HV, V] and the pool."""
    tensors = mixed_qkv, a, b, A_log, dt_bias, initial_state
    return _engines.packed_decode(
        *tensors,
        scale=scale,
        out=out,
        l2_norm=use_qk_l2norm_in_kernel,
        read_slots=ssm_state_indices,
    )


def fused_recurrent_kda_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The same with `a` [B, HV * K]: through softplus, or a sigmoid times `lower_bound`."""
    tensors = mixed_qkv, a, b, A_log, dt_bias, initial_state
    options: dict[str, Any] = {"scale": scale, "out": out, "l2_norm": use_qk_l2norm_in_kernel}
    return _engines.packed_decode(
        *tensors, per_channel=True, lower_bound=lower_bound, read_slots=ssm_state_indices, **options
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    inplace_update: bool = True,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    out: Tensor | None = None,
    output_indices: Tensor | None = None,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    *,
    return_chunk_states: bool = True,
) -> tuple[Tensor, None, Tensor | None]:
    """Prefill on the pool `initial_state`. Returns (output, None, h).

    h [B, chunks, HV, V, K] is the state that enters each chunk of 64 tokens. Sizing it waits for
    the device, unless `chunk_indices` is given. It is None, which is faster, with `track_state`
    (which receives the state that enters chunk `track_chunk_idx`) or `return_chunk_states=False`.
    """
    if head_first:
        raise refuse("head_first", "False, with inputs of shape [B, T, H, ...]", "True")
    if (out is None) != (output_indices is None):
        raise refuse("out", "it and output_indices together", "only one of them")
    if (track_state is None) != (track_chunk_idx is None):
        raise refuse("track_state", "it and track_chunk_idx together", "only one of them")
    _engines.require_batch(q, v)
    require_rank(g, "g", "[B, T, HV]")
    if out is not None and output_indices is not None:
        _check_mapped_output(v, out, output_indices)
    options = {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel}
    options |= _pool(initial_state, initial_state_indices, updated=inplace_update)
    inputs, chunk_states = (q, k, v, g, beta), None

    if track_state is not None and track_chunk_idx is not None:
        starts = _starting_states(q, v, options).to(track_state.dtype)
        options |= one_checkpoint(
            q, cu_seqlens, track_state, track_chunk_idx * CHUNK_SIZE, CHUNK_SIZE
        )
        result, _ = _engines.run(inputs, options)
        is_start = (track_chunk_idx == 0) & (sequence_lengths(q, cu_seqlens) > 0)
        torch.where(is_start.view(-1, 1, 1, 1), starts, track_state, out=track_state)
    elif return_chunk_states:
        stored_type = k.dtype if k.dtype == torch.bfloat16 else torch.float32
        starts = _starting_states(q, v, options).to(stored_type)
        chunks = None if chunk_indices is None or cu_seqlens is None else len(chunk_indices)
        states, checkpoints = chunk_checkpoints(q, cu_seqlens, starts, CHUNK_SIZE, chunks)
        result, _ = _engines.run(inputs, options | checkpoints)
        chunk_states = states.to(k.dtype).unflatten(0, (len(q), -1))
    else:
        result, _ = _engines.run(inputs, options)

    if out is not None and output_indices is not None:
        result = out.index_copy_(1, output_indices.long(), result)
    return result, None, chunk_states


def _pool(pool: Tensor | None, slots: Tensor | None, *, updated: bool) -> dict[str, Any]:
    if pool is None:
        return {}
    return {"initial_state": pool, "read_slots": slots, "final_state": pool if updated else None}


def _check_mapped_output(v: Tensor, out: Tensor, rows: Tensor) -> None:
    if (out.shape[:1], out.shape[2:], out.dtype) != (v.shape[:1], v.shape[2:], v.dtype):
        raise refuse("out", "v's type, and its shape but for T", f"{out.dtype} {list(out.shape)}")
    if rows.shape != v.shape[1:2]:
        raise refuse("output_indices", f"shape [{v.shape[1]}]", str(list(rows.shape)))


def _starting_states(q: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
    """A copy, since the call may overwrite them. Those of skipped sequences are zero."""
    pool: Tensor | None = options.get("initial_state")
    if pool is None:
        return q.new_zeros(_eager.state_shape(q, v, options | {"state_layout": "vk"}))
    plan(q, q, v, **options, state_layout="vk")  # refuses a pool or slots that cannot be indexed
    slots = options["read_slots"]
    if slots is None:
        return pool.clone()
    inside = slots.clamp(0, len(pool) - 1)
    return pool[inside].masked_fill_((inside != slots).view(-1, 1, 1, 1), 0)
