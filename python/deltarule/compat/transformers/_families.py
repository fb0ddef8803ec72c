"""What each family of layers does before its convolution, and the gates that it asks for.

Projections run in the order of the layer's own forward. Activation checkpointing may run one in
place of the other, and a LoRA's dropout must draw the same masks in both.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from deltarule.compat._projections import split_trained_heads

Options = dict[str, Any]
# q, k, v, g and beta, and the call's options for the gates and the norm's gate.
Projected = tuple[tuple[Tensor, Tensor, Tensor, Tensor, Tensor], Options]
# From a KDA layer's forget gate and its input: g before its activation, and any lower bound.
ForgetGate = Callable[[Any, Tensor], tuple[Tensor, float | None]]


@dataclass(frozen=True)
class Family:
    project: Callable[..., Projected]  # takes the layer, its input and, for KDA, a ForgetGate
    norm: str
    output: str
    has_forget_gate: bool = False


def _heads(projection: Tensor, channels: int) -> Tensor:
    return projection.unflatten(-1, (-1, channels))  # type: ignore[no-any-return]


def _gdn_options(layer: Any, norm_gate: Tensor, beta_activation: str = "sigmoid") -> Options:
    return {
        "gate_activation": "softplus",
        "a_log": layer.A_log,
        "dt_bias": layer.dt_bias,
        "beta_activation": beta_activation,
        "norm_gate": norm_gate,
    }


def _qwen3_5(layer: Any, x: Tensor) -> Projected:
    dims = layer.head_k_dim, layer.head_v_dim
    heads = layer.key_dim // dims[0], layer.value_dim // dims[1]
    q, k, v = split_trained_heads(layer.in_proj_qkv(x), heads, dims)
    z, b, a = layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    return (q, k, v, a, b), _gdn_options(layer, z.reshape(v.shape))


def _qwen3_next(layer: Any, x: Tensor) -> Projected:
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(
        layer.in_proj_qkvz(x), layer.in_proj_ba(x)
    )
    return (q, k, v, a, b), _gdn_options(layer, z)


def _separate_qkv(layer: Any, x: Tensor, key_dim: int, value_dim: int) -> tuple[Tensor, ...]:
    q, k, v = layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)
    return _heads(q, key_dim), _heads(k, key_dim), _heads(v, value_dim)


def _olmo_hybrid(layer: Any, x: Tensor) -> Projected:
    q, k, v = _separate_qkv(layer, x, layer.head_k_dim, layer.head_v_dim)
    b, a, z = layer.b_proj(x), layer.a_proj(x), layer.g_proj(x)
    beta_activation = "double_sigmoid" if layer.allow_neg_eigval else "sigmoid"
    return (q, k, v, a, b), _gdn_options(layer, z.reshape(v.shape), beta_activation)


def _kda(layer: Any, x: Tensor, forget: ForgetGate) -> Projected:
    gate, channels = layer.forget_gate, layer.head_dim
    q, k, v = _separate_qkv(layer, x, channels, channels)
    g, lower_bound = forget(gate, x)
    return (q, k, v, g.reshape(k.shape), layer.b_proj(x)), {
        "gate_activation": "softplus" if lower_bound is None else "bounded",
        "gate_lower_bound": lower_bound,
        "a_log": gate.A_log.flatten(),
        "dt_bias": _heads(gate.dt_bias, channels),
        "beta_activation": "sigmoid",
    }


def _kimi_linear(layer: Any, x: Tensor, forget: ForgetGate) -> Projected:
    inputs, options = _kda(layer, x, forget)
    options["norm_gate"] = _heads(layer.g_b_proj(layer.g_a_proj(x)), layer.head_dim)
    return inputs, options


def _bailing_hybrid(layer: Any, x: Tensor, forget: ForgetGate) -> Projected:
    inputs, options = _kda(layer, x, forget)
    options["norm_gate"] = _heads(layer.g_proj(x), layer.head_dim)
    return inputs, options


QWEN3_5 = Family(_qwen3_5, "norm", "out_proj")
QWEN3_NEXT = Family(_qwen3_next, "norm", "out_proj")
OLMO_HYBRID = Family(_olmo_hybrid, "o_norm", "o_proj")
KIMI_LINEAR = Family(_kimi_linear, "o_norm", "o_proj", has_forget_gate=True)
BAILING_HYBRID = Family(_bailing_hybrid, "o_norm", "o_proj", has_forget_gate=True)


def kimi_gate(gate: Any, x: Tensor) -> tuple[Tensor, float | None]:
    return gate.f_b_proj(gate.f_a_proj(x)), None


def glm_gate(gate: Any, x: Tensor) -> tuple[Tensor, float | None]:
    return gate.f_b_proj(gate.f_a_proj(x)), gate.safe_gate_lower_bound


def bailing_gate(gate: Any, x: Tensor) -> tuple[Tensor, float | None]:
    return gate.f_proj(x), gate.lower_bound if gate.safe_gate else None
