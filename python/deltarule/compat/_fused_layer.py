"""A transformers layer as its projections and one call: convolution, gates, recurrence and norm."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from deltarule import _eager
from deltarule.compat._projections import split_heads

_MAX_CONV_WIDTH = 4
_TYPES = (torch.float32, torch.bfloat16, torch.float16)

# The call's raw inputs, and the options that depend on the family.
Projected = tuple[_eager.Inputs, dict[str, Any]]


def _heads(projection: Tensor, channels: int) -> Tensor:
    return torch.unflatten(projection, -1, (-1, channels))


def _qwen3_5(layer: Any, x: Tensor) -> Projected:
    heads, dims = (layer.num_k_heads, layer.num_v_heads), (layer.head_k_dim, layer.head_v_dim)
    q, k, v = split_heads(layer.in_proj_qkv(x), heads, dims)
    options = {"a_log": layer.A_log, "dt_bias": layer.dt_bias}
    options["norm_gate"] = layer.in_proj_z(x).view(v.shape)
    return (q, k, v, layer.in_proj_a(x), layer.in_proj_b(x), None), options


def _qwen3_next(layer: Any, x: Tensor) -> Projected:
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(
        layer.in_proj_qkvz(x), layer.in_proj_ba(x)
    )
    return (q, k, v, a, b, None), {"a_log": layer.A_log, "dt_bias": layer.dt_bias, "norm_gate": z}


def _olmo_hybrid(layer: Any, x: Tensor) -> Projected:
    q, k = (_heads(project(x), layer.head_k_dim) for project in (layer.q_proj, layer.k_proj))
    v, z = (_heads(project(x), layer.head_v_dim) for project in (layer.v_proj, layer.g_proj))
    options = {"a_log": layer.A_log, "dt_bias": layer.dt_bias, "norm_gate": z}
    if layer.allow_neg_eigval:
        options["beta_activation"] = "double_sigmoid"
    return (q, k, v, layer.a_proj(x), layer.b_proj(x), None), options


def _kimi_linear(layer: Any, x: Tensor) -> Projected:
    gate, channels = layer.forget_gate, layer.head_dim
    q, k, v = (
        _heads(project(x), channels) for project in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    g = _heads(gate.f_b_proj(gate.f_a_proj(x)), channels)
    options = {"a_log": gate.A_log.flatten(), "dt_bias": _heads(gate.dt_bias, channels)}
    options["norm_gate"] = _heads(layer.g_b_proj(layer.g_a_proj(x)), channels)
    return (q, k, v, g, layer.b_proj(x), None), options


@dataclass(frozen=True)
class _Family:
    project: Callable[[Any, Tensor], Projected]
    norm: str
    output: str
    others: str  # its other modules and parameters
    bypassed: tuple[str, ...] = ()  # the modules that the call replaces, besides `norm`

    def describes(self, layer: nn.Module) -> bool:
        """A layer with any further part may compute something that the call leaves out."""
        parts = {self.norm, self.output, "conv1d", *self.others.split(), *self.bypassed}
        return parts == layer._modules.keys() | layer._parameters.keys()


_QWEN3_5 = _Family(
    _qwen3_5, "norm", "out_proj", "A_log dt_bias in_proj_qkv in_proj_z in_proj_a in_proj_b"
)
_FAMILIES = {
    "Qwen3_5GatedDeltaNet": _QWEN3_5,
    "Qwen3_5MoeGatedDeltaNet": _QWEN3_5,
    "Qwen3NextGatedDeltaNet": _Family(
        _qwen3_next, "norm", "out_proj", "A_log dt_bias in_proj_qkvz in_proj_ba"
    ),
    "OlmoHybridGatedDeltaNet": _Family(
        _olmo_hybrid, "o_norm", "o_proj", "A_log dt_bias q_proj k_proj v_proj a_proj b_proj g_proj"
    ),
    "KimiLinearDeltaAttention": _Family(
        _kimi_linear,
        "o_norm",
        "o_proj",
        "q_proj k_proj v_proj b_proj g_a_proj g_b_proj",
        bypassed=("forget_gate",),
    ),
}


def _is_hooked(module: nn.Module) -> bool:
    """By the user or by Accelerate, whose hooks may bring in weights that rest elsewhere."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _can_fuse(family: _Family, layer: Any, x: Tensor, cache: Any) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or x.dtype not in _TYPES:
        return False
    if torch.is_autocast_enabled(x.device.type):
        return False
    if any(_is_hooked(layer._modules[name]) for name in ("conv1d", family.norm, *family.bypassed)):
        return False
    # A cache that records its past keeps every input of the convolution.
    return cache is None or not getattr(cache.layers[layer.layer_idx], "record_past", True)


def _run(family: _Family, layer: Any, x: Tensor, cache: Any) -> Any:
    inputs, options = family.project(layer, x)
    norm, conv, index = layer._modules[family.norm], layer.conv1d, layer.layer_idx
    conv_weight = conv.weight.squeeze(1)
    options = {
        "l2_norm": True,
        "gate_activation": "softplus",
        "beta_activation": "sigmoid",
        "conv_weight": conv_weight,
        "conv_bias": conv.bias,
        "norm_weight": norm.weight,
        "norm_epsilon": norm.variance_epsilon,
        "norm_activation": norm.activation,
        **options,
    }
    is_first = cache is not None and not cache.has_previous_state(index, state_idx=0)
    if is_first:
        options["conv_state"] = x.new_empty(len(x), *conv_weight.shape)
        options["output_final_state"] = True
    elif cache is not None:
        states = cache.layers[index]
        options["conv_state"] = states.conv_states[0]
        options["initial_state"] = options["final_state"] = states.recurrent_states[0]
    out, state = _eager.forward(inputs, options)
    if is_first:
        cache.update_conv_state(options["conv_state"], index, conv_kernel_size=conv_weight.shape[1])
        cache.update_recurrent_state(state, index)
    return layer._modules[family.output](out.flatten(2))


def with_fused_path(layer: Any, unfused: Callable[..., Any]) -> Callable[..., Any]:
    """`layer`'s forward: one call in plain inference, and `unfused` for all else."""
    family = _FAMILIES.get(type(layer).__name__)
    if family is None or not family.describes(layer):
        return unfused
    mask_padding = inspect.unwrap(type(layer).forward).__globals__.get(
        "apply_mask_to_padding_states"
    )
    if (
        mask_padding is None
        or layer.activation not in ("silu", "swish")
        or layer.conv_kernel_size > _MAX_CONV_WIDTH
        or getattr(layer._modules[family.norm], "activation", None) not in ("silu", "sigmoid")
    ):
        return unfused

    def forward(
        self: Any,
        hidden_states: Tensor,
        cache_params: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        is_packed = kwargs.get("cu_seq_lens_q") is not None or kwargs.get("cu_seqlens") is not None
        if is_packed or not _can_fuse(family, self, hidden_states, cache_params):
            return unfused(self, hidden_states, cache_params, attention_mask, **kwargs)
        return _run(family, self, mask_padding(hidden_states, attention_mask), cache_params)

    return forward
