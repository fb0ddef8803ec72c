"""vLLM 0.36.0's decode, verify and prefill functions.

States are [slots, HV, V, K]. A slot of 0 or less is padding: it gives zero output and touches no
state. No function waits for the device, so a CUDA graph can capture each. None has a gradient.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from deltarule.compat import _engines, _vllm_call
from deltarule.compat._casts import as_float32
from deltarule.compat._checks import require_batch, require_rank
from deltarule.compat._engines import per_token
from deltarule.compat._errors import refuse, refuse_type
from deltarule.compat._vllm_kda import (
    chunk_kda,
    chunk_kda_with_fused_gate,
    fused_recurrent_kda,
    fused_recurrent_kda_fwd,
    fused_recurrent_kda_packed_decode,
)

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "chunk_kda_with_fused_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_recurrent_kda",
    "fused_recurrent_kda_fwd",
    "fused_recurrent_kda_packed_decode",
    "fused_sigmoid_gating_delta_rule_update",
]

_UPDATE_NAMES = _vllm_call.NAMES | _engines.RAW_GATE_NAMES
_PREFILL_NAMES = _vllm_call.NAMES | {"out": "core_attn_out"}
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
    require_batch(q, v)
    a = per_token(a, "a", v, q.shape[3]) if is_kda else per_token(a, "a", v)
    g, options = _engines.raw_decay(a, A_log, dt_bias, softplus=(beta, threshold))
    b = per_token(b, "b", v)
    if beta_scale in _BETA_ACTIVATIONS:
        options["beta_activation"] = _BETA_ACTIVATIONS[beta_scale]
    else:
        b = beta_scale * as_float32(b, "b").sigmoid()
    options |= {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel}
    states = initial_state, inplace_final_state, ssm_state_indices, num_accepted_tokens
    return _vllm_call.recurrent((q, k, v, g, b), options, _UPDATE_NAMES, *states)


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
    return _vllm_call.recurrent((q, k, v, g, beta), options, _vllm_call.NAMES, *states)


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
    tensors = mixed_qkv, a, b, A_log, dt_bias, initial_state, ssm_state_indices
    return _engines.packed_decode(
        *tensors,
        scale=scale,
        out=out,
        l2_norm=use_qk_l2norm_in_kernel,
        padding_slot=_vllm_call.NULL_BLOCK,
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
    options: dict[str, Any] = {"scale": scale, "cu_seqlens": cu_seqlens}
    options |= {"initial_state": initial_state, "output_final_state": output_final_state}
    options["l2_norm"] = use_qk_l2norm_in_kernel
    if core_attn_out is not None:
        require_batch(q, v)
        options["out"] = _front(core_attn_out, v)
    checkpoint = checkpoint_state, checkpoint_offsets
    return _vllm_call.prefill((q, k, v, g, beta), options, _PREFILL_NAMES, *checkpoint)


def _front(buffer: Tensor, v: Tensor) -> Tensor:
    """The first elements of `buffer`, in v's shape."""
    if not isinstance(buffer, Tensor):
        raise refuse_type("core_attn_out", "a torch.Tensor", buffer)
    if buffer.numel() < v.numel() or not buffer.is_contiguous():
        got = f"shape {list(buffer.shape)} and strides {list(buffer.stride())}"
        raise refuse("core_attn_out", f"at least {v.numel()} contiguous elements", got)
    return buffer.view(-1)[: v.numel()].view(v.shape)
