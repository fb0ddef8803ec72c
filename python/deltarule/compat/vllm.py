"""vLLM 0.35.0's decode, verify and prefill functions (`vllm.third_party.flash_linear_attention`).

States are [slots, HV, V, K]. A slot of 0 or less is padding: it gives zero output and touches no
state. No function waits for the device, so a CUDA graph can capture each. None has a gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deltarule.compat import _engines
from deltarule.compat._chunk_states import one_checkpoint
from deltarule.compat._engines import per_sequence, per_token
from deltarule.compat._fla_call import refuse, require_rank

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "chunk_kda_with_fused_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_recurrent_kda",
    "fused_sigmoid_gating_delta_rule_update",
]

_NULL_BLOCK = 0
_BETA_ACTIVATIONS = {1.0: "sigmoid", 2.0: "double_sigmoid"}


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: float = 1.0,
    threshold: float = 20.0,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    beta_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Decode or verify from the raw gates `a` and `b`. `beta` and `threshold` are softplus's.

    With `ssm_state_indices` [N, D], a sequence starts from column `num_accepted_tokens - 1`, and
    the state after its token t goes to column t. Returns the output and the pool, or without
    `inplace_final_state` a new state for each token.
    """
    _engines.require_batch(q, v)
    a = per_token(a, "a", v, q.shape[3]) if is_kda else per_token(a, "a", v)
    g, options = _engines.raw_decay(a, A_log, dt_bias, softplus=(beta, threshold))
    b = per_token(b, "b", v)
    if beta_scale in _BETA_ACTIVATIONS:
        options["beta_activation"] = _BETA_ACTIVATIONS[beta_scale]
    else:
        b = beta_scale * b.float().sigmoid()
    options |= {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel}
    states = initial_state, inplace_final_state, ssm_state_indices, num_accepted_tokens
    return _recurrent((q, k, v, g, b), options, *states)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """As `fused_sigmoid_gating_delta_rule_update`, from a log decay and beta, each [B, T, HV]."""
    require_rank(g, "g", "[B, T, HV]")
    options = {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel}
    states = initial_state, inplace_final_state, ssm_state_indices, num_accepted_tokens
    return _recurrent((q, k, v, g, beta), options, *states)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor]:
    """The same with `g` [B, T, HV, K]. Further keywords are ignored, as in the original."""
    require_rank(g, "g", "[B, T, HV, K]")
    options = {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel}
    states = initial_state, inplace_final_state, ssm_state_indices, None
    return _recurrent((q, k, v, g, beta), options, *states)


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
    slots: dict[str, Any] = {"read_slots": ssm_state_indices, "padding_slot": _NULL_BLOCK}
    return _engines.packed_decode(
        *tensors, scale=scale, out=out, l2_norm=use_qk_l2norm_in_kernel, **slots
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    core_attn_out: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Prefill, from one state for each sequence. The output goes into `core_attn_out` if given.

    `checkpoint_state[n]` receives the state after `checkpoint_offsets[n]` tokens, if that is a
    multiple of 64 inside the sequence. `chunk_indices` and `chunk_offsets` are not needed.
    """
    require_rank(g, "g", "[B, T, HV]")
    options = _checkpoint(q, cu_seqlens, checkpoint_state, checkpoint_offsets)
    if core_attn_out is not None:
        if core_attn_out.numel() < v.numel() or not core_attn_out.is_contiguous():
            got = f"shape {list(core_attn_out.shape)} and strides {list(core_attn_out.stride())}"
            raise refuse("core_attn_out", f"at least {v.numel()} contiguous elements", got)
        options["out"] = core_attn_out.view(-1)[: v.numel()].view(v.shape)
    settings = scale, initial_state, output_final_state, cu_seqlens, use_qk_l2norm_in_kernel
    return _prefill((q, k, v, g, beta), options, *settings)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    """The same with `g` [B, T, HV, K]. Further keywords are ignored, as in the original."""
    require_rank(g, "g", "[B, T, HV, K]")
    options = _checkpoint(q, cu_seqlens, checkpoint_state, checkpoint_offsets)
    settings = scale, initial_state, output_final_state, cu_seqlens, use_qk_l2norm_in_kernel
    return _prefill((q, k, v, g, beta), options, *settings)


def chunk_kda_with_fused_gate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    g_bias: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda` from the raw gate: through softplus, or a sigmoid times `lower_bound`."""
    require_rank(raw_g, "raw_g", "[B, T, HV, K]")
    g, options = _engines.raw_decay(raw_g, A_log, g_bias, lower_bound)
    settings = scale, initial_state, output_final_state, cu_seqlens, use_qk_l2norm_in_kernel
    return _prefill((q, k, v, g, beta), options, *settings)


def _checkpoint(
    q: Tensor, cu_seqlens: Tensor | None, states: Tensor | None, positions: Tensor | None
) -> dict[str, Any]:
    if states is None and positions is None:
        return {}
    if states is None or positions is None:
        raise refuse("checkpoint_state", "it and checkpoint_offsets together", "only one of them")
    return one_checkpoint(q, cu_seqlens, states, positions, _engines.CHUNK_SIZE)


def _prefill(
    inputs: _engines.Inputs,
    options: dict[str, Any],
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    l2_norm: bool,
) -> tuple[Tensor, Tensor | None]:
    options |= {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": l2_norm}
    options |= {"initial_state": initial_state, "output_final_state": output_final_state}
    return _engines.run(inputs, options)


def _recurrent(
    inputs: _engines.Inputs,
    options: dict[str, Any],
    pool: Tensor | None,
    in_place: bool,
    slots: Tensor | None,
    accepted: Tensor | None,
) -> tuple[Tensor, Tensor]:
    q, _, v, _, beta = inputs
    _engines.require_batch(q, v)
    require_rank(beta, "beta", "[B, T, HV]")
    if pool is None:
        raise refuse("initial_state", "a pool of shape [slots, HV, V, K]", "None")
    if slots is None and accepted is not None:
        raise refuse("ssm_state_indices", "a tensor with num_accepted_tokens", "None")
    slots = per_sequence(slots, q, options["cu_seqlens"])
    accepted = per_sequence(accepted, q, options["cu_seqlens"])
    if not in_place:
        options |= _new_token_states(q, options["cu_seqlens"], pool, slots, accepted)
        return _engines.run(inputs, options)[0], options["token_states"]
    options["padding_slot"] = _NULL_BLOCK
    if slots is None or (slots.ndim == 1 and accepted is None):
        options |= {"initial_state": pool, "final_state": pool, "read_slots": slots}
    elif accepted is None:
        options |= {"initial_state": pool, "read_slots": slots[:, 0]}
        options |= {"token_states": pool, "token_slots": slots}
    else:
        columns = slots[:, None] if slots.ndim == 1 else slots
        options |= {"token_states": pool, "token_slots": columns, "accepted": accepted}
    return _engines.run(inputs, options)[0], pool


def _new_token_states(
    q: Tensor,
    cu_seqlens: Tensor | None,
    pool: Tensor,
    slots: Tensor | None,
    accepted: Tensor | None,
) -> dict[str, Any]:
    """The options that leave the pool alone, and put a state for each row into a new tensor."""
    batch, tokens = q.shape[:2]
    starts = (
        tokens * torch.arange(batch, device=q.device) if cu_seqlens is None else cu_seqlens[:-1]
    )
    if slots is not None:
        if slots.ndim > 1 and accepted is None:
            slots = slots[:, 0]
        elif slots.ndim > 1 and accepted is not None:
            column = (accepted[:, None].long() - 1).clamp(0, slots.shape[1] - 1)
            slots = slots.gather(1, column)[:, 0].where(column[:, 0] == accepted - 1, -1)
        slots = slots.where(slots != _NULL_BLOCK, -1)  # since row 0 is no padding
    return {
        "initial_state": pool,
        "read_slots": slots,
        "token_states": pool.new_empty((batch * tokens, *pool.shape[1:])),
        "token_slots": starts[:, None] + torch.arange(tokens, device=q.device),
    }
