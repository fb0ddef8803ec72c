"""What vLLM's and SGLang's functions have in common. Their states are [slots, HV, V, K]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deltarule.compat._casts import as_float32, call, parameter, widened_unless
from deltarule.compat._checks import require_rank
from deltarule.compat._errors import Names, refuse, refuse_type
from deltarule.compat._projections import split_heads

Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]  # q, k, v, g, beta

CHUNK_SIZE = 64  # of both engines' prefill kernels
_EXACT_SOFTPLUS = 20.0  # from this threshold on, cutting softplus off changes no float32

NAMES = {
    "a_log": "A_log",
    "gate_lower_bound": "lower_bound",
    "l2_norm": "use_qk_l2norm_in_kernel",
    "final_state": "initial_state",
    "read_slots": "ssm_state_indices",
}
RAW_GATE_NAMES = {"g": "a", "beta": "b"}
PACKED_NAMES = NAMES | RAW_GATE_NAMES | dict.fromkeys("qkv", "mixed_qkv")


def run(inputs: Inputs, options: dict[str, Any], names: Names) -> tuple[Tensor, Any]:
    """Like the originals, this records no gradient, though parameters may require one."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            return run(inputs, options, names)
    q, k, v, g, beta = inputs
    options["state_layout"] = "vk"
    gates = widened_unless(g, q.dtype), widened_unless(beta, q.dtype), None
    return call((q, k, v, *gates), options, names)


def require_states(states: Tensor, name: str, q: Tensor, v: Tensor, least: int) -> None:
    """For states that the drop-in reads or writes itself."""
    if not isinstance(states, Tensor) or not states.is_floating_point():
        raise refuse_type(name, "a torch.Tensor of floats", states)
    state = [*v.shape[2:], q.shape[3]]
    if list(states.shape[1:]) != state or len(states) < least or states.device != q.device:
        got = f"{list(states.shape)} on {states.device}"
        raise refuse(name, f"{least} or more states of shape {state} on {q.device}", got)


def per_token(gate: Tensor, name: str, v: Tensor, *channels: int) -> Tensor:
    """A gate as [B, T, HV, *channels]. It may come with merged axes, or with spare rows."""
    if not isinstance(gate, Tensor):
        raise refuse_type(name, "a torch.Tensor", gate)
    batch, tokens, heads, _ = v.shape
    rows, row = batch * tokens, heads * (channels[0] if channels else 1)
    if gate.numel() != rows * row:
        # Were any larger tensor taken, one gate per key channel would pass for one per head.
        long_axes = [size for size in gate.shape if size != 1]
        row_axes = [size for size in (heads, *channels) if size != 1]
        if gate.numel() < rows * row or long_axes[1:] not in (row_axes, [row]):
            raise refuse(name, f"shape {[rows, heads, *channels]}", str(list(gate.shape)))
        gate = gate.reshape(-1, row)[:rows]
    return gate.reshape(batch, tokens, heads, *channels)


def raw_decay(
    a: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
    softplus: tuple[float, float] = (1.0, _EXACT_SOFTPLUS),
    a_log_name: str = "A_log",
) -> tuple[Tensor, dict[str, Any]]:
    """`g` and its options for the raw gate `a`. `softplus` is (beta, threshold)."""
    if not isinstance(a_log, Tensor):
        raise refuse_type(a_log_name, "a torch.Tensor beside a raw gate", a_log)
    if a_log.ndim != 1:
        a_log = a_log.flatten()
    if isinstance(dt_bias, Tensor) and a.ndim == 4 and dt_bias.numel() == a.shape[2:].numel():
        dt_bias = dt_bias.reshape(a.shape[2:])
    parameters = {"a_log": a_log, "dt_bias": dt_bias}
    if lower_bound is not None:
        return a, {"gate_activation": "bounded", "gate_lower_bound": lower_bound, **parameters}
    if softplus[0] == 1 and softplus[1] >= _EXACT_SOFTPLUS:
        return a, {"gate_activation": "softplus", **parameters}
    biased = as_float32(a, "a")
    if dt_bias is not None:
        biased = biased + parameter(dt_bias, "dt_bias", a.shape[2:])
    rate = parameter(a_log, a_log_name, (a.shape[2], *[1] * (a.ndim - 3))).exp()
    return -rate * torch.nn.functional.softplus(biased, *softplus), {}


def packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    pool: Tensor,
    slots: Tensor,
    *,
    per_channel: bool = False,
    lower_bound: float | None = None,
    names: Names = PACKED_NAMES,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """One token a sequence, from its row of the packed projection. Returns (out, pool)."""
    require_rank(mixed_qkv, "mixed_qkv", "[B, channels]", optional=False)
    require_rank(pool, "initial_state", "[slots, HV, V, K]", optional=False)
    _, heads, value_dim, key_dim = pool.shape
    if 0 in (heads, value_dim, key_dim):
        raise refuse("initial_state", "shape [slots, HV, V, K]", str(list(pool.shape)))
    qk_heads, rest = divmod(mixed_qkv.shape[1] - heads * value_dim, 2 * key_dim)
    if qk_heads < 1 or rest:
        expected = f"shape [B, 2 * H * {key_dim} + {heads * value_dim}]"
        raise refuse("mixed_qkv", expected, str(list(mixed_qkv.shape)))
    q, k, v = split_heads(mixed_qkv, (qk_heads, heads), (key_dim, value_dim))
    a = per_token(a, names["g"], v, key_dim) if per_channel else per_token(a, names["g"], v)
    g, gate_options = raw_decay(a, a_log, dt_bias, lower_bound)
    options |= gate_options
    options |= {"initial_state": pool, "final_state": pool, "read_slots": slots}
    options["beta_activation"] = "sigmoid"
    return run((q, k, v, g, per_token(b, names["beta"], v)), options, names)
