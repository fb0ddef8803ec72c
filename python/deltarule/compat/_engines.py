"""What vLLM's and SGLang's functions have in common. Their states are [slots, HV, V, K]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deltarule import _eager
from deltarule.compat._casts import widened_unless
from deltarule.compat._fla_call import refuse
from deltarule.compat._projections import split_heads

Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]  # q, k, v, g, beta

CHUNK_SIZE = 64  # of both engines' prefill kernels
_EXACT_SOFTPLUS = 20.0  # from this threshold on, cutting softplus off changes no float32


def run(inputs: Inputs, options: dict[str, Any]) -> tuple[Tensor, Any]:
    """Like the originals, this records no gradient, though parameters may require one."""
    q, k, v, g, beta = inputs
    options["state_layout"] = "vk"
    gates = widened_unless(g, q.dtype), widened_unless(beta, q.dtype), None
    return _eager.forward((q, k, v, *gates), options)


def require_batch(q: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("v", v)):
        if tensor.ndim != 4:
            raise refuse(name, "shape [B, T, heads, channels]", str(list(tensor.shape)))


def per_sequence(indices: Tensor | None, q: Tensor, cu_seqlens: Tensor | None) -> Any:
    """The engines' index buffers may be longer than the batch."""
    count = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return indices if indices is None or indices.shape[0] == count else indices[:count]


def per_token(gate: Tensor, name: str, v: Tensor, *channels: int) -> Tensor:
    """A gate as [B, T, HV, *channels]. It may come with merged axes, or with spare rows."""
    batch, tokens, heads, _ = v.shape
    try:
        return gate.reshape(batch, tokens, heads, *channels)
    except RuntimeError:
        row = heads * (channels[0] if channels else 1)
        if gate.numel() < batch * tokens * row or gate.numel() % row:
            shape = [batch * tokens, heads, *channels]
            raise refuse(name, f"shape {shape}", str(list(gate.shape))) from None
        return gate.reshape(-1, row)[: batch * tokens].view(batch, tokens, heads, *channels)


def raw_decay(
    a: Tensor,
    a_log: Tensor,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
    softplus: tuple[float, float] = (1.0, _EXACT_SOFTPLUS),
) -> tuple[Tensor, dict[str, Any]]:
    """`g` and its options for the raw gate `a`. `softplus` is (beta, threshold)."""
    if a_log.ndim != 1:
        a_log = a_log.flatten()
    if dt_bias is not None and a.ndim == 4 and dt_bias.numel() == a.shape[2:].numel():
        dt_bias = dt_bias.reshape(a.shape[2:])
    parameters = {"a_log": a_log, "dt_bias": dt_bias}
    if lower_bound is not None:
        return a, {"gate_activation": "bounded", "gate_lower_bound": lower_bound, **parameters}
    if softplus[0] == 1 and softplus[1] >= _EXACT_SOFTPLUS:
        return a, {"gate_activation": "softplus", **parameters}
    rate = a_log.float().exp().view(-1, *[1] * (a.ndim - 3))
    biased = a.float() if dt_bias is None else a.float() + dt_bias
    return -rate * torch.nn.functional.softplus(biased, *softplus), {}


def packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor,
    *,
    per_channel: bool = False,
    lower_bound: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """One token a sequence, from its row of the packed projection. Returns (out, pool)."""
    if pool.ndim != 4 or 0 in pool.shape[1:]:
        raise refuse("initial_state", "shape [slots, HV, V, K]", str(list(pool.shape)))
    _, heads, value_dim, key_dim = pool.shape
    qk_heads, rest = divmod(mixed_qkv.shape[-1] - heads * value_dim, 2 * key_dim)
    if mixed_qkv.ndim != 2 or qk_heads < 1 or rest:
        expected = f"shape [B, 2 * H * {key_dim} + {heads * value_dim}]"
        raise refuse("mixed_qkv", expected, str(list(mixed_qkv.shape)))
    q, k, v = split_heads(mixed_qkv, (qk_heads, heads), (key_dim, value_dim))
    a = per_token(a, "a", v, key_dim) if per_channel else per_token(a, "a", v)
    g, gate_options = raw_decay(a, a_log, dt_bias, lower_bound)
    options |= {"initial_state": pool, "final_state": pool, "beta_activation": "sigmoid"}
    return run((q, k, v, g, per_token(b, "b", v)), options | gate_options)
