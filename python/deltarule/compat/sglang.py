"""SGLang 1.0.1's decode, verify and prefill functions (`sglang.kernels.ops.attention`).

States are [slots, HV, V, K]. A negative slot is padding: it gives zero output and touches no state.
So are entries that would write slot 0 together. None of the functions has a gradient.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from deltarule.compat import _engines, _sglang_call
from deltarule.compat._casts import as_float32
from deltarule.compat._checks import require_batch, require_rank
from deltarule.compat._engines import per_token
from deltarule.compat._errors import refuse, refuse_given

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_recurrent_gated_delta_rule_update",
    "fused_recurrent_kda_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
]

_RAW_UPDATE_NAMES = _sglang_call.UPDATE_NAMES | _engines.RAW_GATE_NAMES
_NO_LOG = "(see deltarule.new_log for our log of drafts)"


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
    `cache_steps` only steers SGLang's kernel.
    """
    if cache_ring:
        raise refuse("cache_ring", f"False {_NO_LOG}", "True")
    refuse_given(
        _NO_LOG,
        replayssm_rawv=replayssm_rawv,
        replayssm_rawk=replayssm_rawk,
        replayssm_g=replayssm_g,
        replayssm_beta=replayssm_beta,
        ring_indices=ring_indices,
        u_states_buffer=u_states_buffer,
        k_states_buffer=k_states_buffer,
        g_states_buffer=g_states_buffer,
    )
    if match_cutedsl_decode:
        raise refuse("match_cutedsl_decode", "False, since our bits are our own", "True")
    require_batch(q, v)
    a = per_token(a, "a", v, q.shape[3]) if is_kda else per_token(a, "a", v)
    softplus = softplus_beta, softplus_threshold
    g, options = _engines.raw_decay(a, A_log, dt_bias, lower_bound, softplus)
    b = per_token(b, "b", v)
    if round_beta_to_input_dtype:
        b = as_float32(b, "b").sigmoid().to(b.dtype)
    else:
        options["beta_activation"] = "sigmoid"
    options |= {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel}
    return _sglang_call.update(
        (q, k, v, g, b),
        options,
        _RAW_UPDATE_NAMES,
        pool=initial_state_source,
        slots=initial_state_indices,
        updated=not disable_state_update,
        buffer=intermediate_states_buffer,
        rows=intermediate_state_indices,
        parents=retrieve_parent_token,
    )


def fused_recurrent_gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state_source: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    disable_state_update: bool = False,
    disable_output_calculation: bool = False,
    intermediate_states_buffer: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    cache_steps: int | None = None,
    retrieve_parent_token: Tensor | None = None,
) -> Tensor:
    """The same from a log decay and beta, each [B, T, HV]. The output is always computed."""
    require_batch(q, v)
    require_rank(g, "g", "[B, T, HV]")
    require_rank(beta, "beta", "[B, T, HV]")
    buffer = intermediate_states_buffer
    require_rank(buffer, "intermediate_states_buffer", "[rows, D, HV, V, K]")
    if buffer is not None and cache_steps not in (None, buffer.shape[1]):  # here, its row stride
        raise refuse("cache_steps", f"the buffer's D={buffer.shape[1]}", str(cache_steps))
    return _sglang_call.update(
        (q, k, v, g, beta),
        {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel},
        _sglang_call.UPDATE_NAMES,
        pool=initial_state_source,
        slots=initial_state_indices,
        updated=not disable_state_update,
        buffer=buffer,
        rows=intermediate_state_indices,
        parents=retrieve_parent_token,
    )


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
    slots = _sglang_call.packed_slots(ssm_state_indices, mixed_qkv)
    tensors = mixed_qkv, a, b, A_log, dt_bias, initial_state, slots
    return _engines.packed_decode(*tensors, scale=scale, out=out, l2_norm=use_qk_l2norm_in_kernel)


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
    slots = _sglang_call.packed_slots(ssm_state_indices, mixed_qkv)
    tensors = mixed_qkv, a, b, A_log, dt_bias, initial_state, slots
    options: dict[str, Any] = {"scale": scale, "out": out, "l2_norm": use_qk_l2norm_in_kernel}
    return _engines.packed_decode(*tensors, per_channel=True, lower_bound=lower_bound, **options)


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
    return_chunk_states: bool | None = None,
) -> tuple[Tensor, None, Tensor | None]:
    """Prefill on the pool `initial_state`. Returns (output, None, h).

    h [B, chunks, HV, V, K] is the state that enters each chunk of 64 tokens. It is computed when it
    is first read, which must be before the inputs change; with `return_chunk_states=True` at once,
    and with False never. `track_state` receives the state that enters chunk `track_chunk_idx`.
    `chunk_indices` only gives the number of chunks, and `chunk_offsets` is not needed.
    """
    if head_first:
        raise refuse("head_first", "False, with inputs of shape [B, T, H, ...]", "True")
    require_rank(g, "g", "[B, T, HV]")
    result, chunk_states = _sglang_call.prefill(
        (q, k, v, g, beta),
        {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel},
        pool=initial_state,
        slots=initial_state_indices,
        updated=inplace_update,
        track_state=track_state,
        track_chunk_idx=track_chunk_idx,
        chunk_indices=chunk_indices,
        return_chunk_states=return_chunk_states,
        out=out,
        output_indices=output_indices,
    )
    return result, None, chunk_states


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_intermediate_states: bool = False,
    track_state: Tensor | None = None,
    track_chunk_idx: Tensor | None = None,
    beta_is_raw: bool = False,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    *,
    return_chunk_states: bool | None = None,
) -> Tensor | tuple[Tensor, Tensor | None]:
    """The same with `g` [B, T, HV, K]. Returns the output, and h if `output_intermediate_states`.

    With `A_log`, `g` is the raw gate: through softplus, or a sigmoid times `lower_bound`. Without
    it, `lower_bound` only states the range of the log decay.
    """
    require_rank(g, "g", "[B, T, HV, K]", optional=False)
    options: dict[str, Any] = {}
    if A_log is None:
        refuse_given("without A_log", dt_bias=dt_bias)
    else:
        g, options = _engines.raw_decay(g, A_log, dt_bias, lower_bound)
    if not output_intermediate_states:
        refuse_given("without output_intermediate_states", return_chunk_states=return_chunk_states)
    options |= {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel}
    options["beta_activation"] = "sigmoid" if beta_is_raw else "identity"
    results = _sglang_call.prefill(
        (q, k, v, g, beta),
        options,
        pool=initial_state,
        slots=initial_state_indices,
        updated=True,
        track_state=track_state,
        track_chunk_idx=track_chunk_idx,
        chunk_indices=chunk_indices,
        return_chunk_states=return_chunk_states if output_intermediate_states else False,
    )
    return results if output_intermediate_states else results[0]
