"""A layer as its projections and one call: convolution, gates, recurrence and norm."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from deltarule._api import gated_delta_rule
from deltarule._options import MAX_CONV_WIDTH
from deltarule.compat.transformers import _known
from deltarule.compat.transformers._code import fingerprint
from deltarule.compat.transformers._families import Family

_NORM_ACTIVATIONS = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}

# Every method through which a layer's own forward reaches the cache, and the cache's layer.
_LAYER_METHODS = ("update_conv_state", "update_recurrent_state", "increase_count")
_CACHE_METHODS = (
    *_LAYER_METHODS,
    "has_previous_state",
    "get_conv_state",
    "get_recurrent_state",
    "is_recording_past",
    "get_recurrent_states_to_keep",
)

_fingerprint_of = functools.lru_cache(maxsize=64)(fingerprint)


@functools.lru_cache(maxsize=64)
def _cache_fingerprint(cache: type, layer: type) -> str:
    return fingerprint(
        *(getattr(cache, name, None) for name in _CACHE_METHODS),
        *(getattr(layer, name, None) for name in _LAYER_METHODS),
    )


def takes_call(x: Tensor) -> bool:
    """Tracers and `torch.func` cannot follow `obstacle` or the cache."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or x.is_meta
    )


def obstacle(family: Family, layer: Any, cache: Any) -> str:
    """Why the layer cannot be fused as it is now, or "". All of this can change after `patch`."""
    parts = layer._modules
    norm = parts[family.norm]
    if reason := _bypass_obstacle(family.norm, norm, _known.NORMS):
        return reason
    if family.has_forget_gate and (
        reason := _bypass_obstacle("forget_gate", parts["forget_gate"], _known.FORGET_GATES)
    ):
        return reason
    if layer.activation not in ("silu", "swish"):
        return f"the convolution's activation is {layer.activation}"
    if norm.activation not in _NORM_ACTIVATIONS:
        return f"the norm's activation is {norm.activation}"
    if norm.variance_epsilon <= 0:
        return "the norm has no epsilon"
    if norm.weight.dtype == torch.float64:
        return "its weights are float64"
    if layer.conv_kernel_size > MAX_CONV_WIDTH:
        return f"the convolution is wider than {MAX_CONV_WIDTH}"
    return "" if cache is None else _cache_obstacle(cache, layer.layer_idx)


def continues_with_gradients(layer: Any, cache: Any) -> bool:
    """The call would update the cache's state in place, which has no gradient."""
    return (
        cache is not None
        and torch.is_grad_enabled()
        and bool(cache.layers[layer.layer_idx].has_previous_state[0])
    )


def _bypass_obstacle(name: str, module: nn.Module, known: Any) -> str:
    """The call does this module's work, so the module must have nothing else to do."""
    kind = type(module)
    if (found := _fingerprint_of(kind.forward)) not in known:
        return _known.unrecognised(f"{kind.__name__}.forward", found)
    if (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
        or kind.__call__ is not nn.Module.__call__
    ):
        return f"{name} has a hook"
    if "forward" in vars(module) and not _runs_its_own_forward(module):
        return f"{name} is offloaded, or its forward was replaced"
    return ""


def _runs_its_own_forward(module: Any) -> bool:
    """A `device_map` wraps every module, but only to move inputs that are already in place."""
    forward, hook = module.forward, getattr(module, "_hf_hook", None)
    if type(hook).__name__ == "AlignDevicesHook" and not module._hf_hook.offload:
        forward = module._old_forward
    return getattr(forward, "__func__", None) is type(module).forward


def _cache_obstacle(cache: Any, index: int) -> str:
    layers = getattr(cache, "layers", ())
    states = layers[index] if index < len(layers) else None
    if (found := _cache_fingerprint(type(cache), type(states))) not in _known.CACHES:  # type: ignore[arg-type]
        return _known.unrecognised(type(cache).__name__, found)
    return "the cache records its past" if layers[index].record_past else ""


def run(family: Family, layer: Any, x: Tensor, cache: Any, offsets: Tensor | None) -> Any:
    """The layer's output. Its padding is already zero in `x`."""
    parts = layer._modules
    if family.has_forget_gate:
        forget = _known.FORGET_GATES[_fingerprint_of(type(parts["forget_gate"]).forward)]
        inputs, options = family.project(layer, x, forget)
    else:
        inputs, options = family.project(layer, x)
    norm, conv = parts[family.norm], parts["conv1d"]
    options.update(
        l2_norm=True,
        conv_weight=conv.weight.squeeze(1),
        conv_bias=conv.bias,
        norm_weight=norm.weight,
        norm_epsilon=norm.variance_epsilon,
        norm_activation=_NORM_ACTIVATIONS[norm.activation],
    )
    if cache is None:
        out, _ = gated_delta_rule(*inputs, cu_seqlens=offsets, **options)
    else:
        out = _run_on_cache(inputs, options, cache, layer.layer_idx)
    return parts[family.output](out.flatten(2))


def _run_on_cache(inputs: tuple[Tensor, ...], options: Any, cache: Any, index: int) -> Tensor:
    states, q = cache.layers[index], inputs[0]
    uncounted = q.shape[1]
    if states.has_previous_state[0]:
        state, conv_state = states.recurrent_states[0], states.conv_states[0]
        out, _ = gated_delta_rule(
            *inputs, initial_state=state, final_state=state, conv_state=conv_state, **options
        )
    else:
        channels, width = options["conv_weight"].shape
        conv_state = q.new_empty(len(q), channels, width)
        out, state = gated_delta_rule(
            *inputs, output_final_state=True, conv_state=conv_state, **options
        )
        cache.update_conv_state(conv_state, index, conv_kernel_size=width)
        cache.update_recurrent_state(state, index)
        uncounted -= width  # the cache took the columns for tokens
    if (count := getattr(states, "cumulative_length_linear", None)) is not None:
        count.add_(uncounted)
    return out
