"""Runs a transformers model's linear-attention layers on deltarule.

Covers Qwen3-Next, Qwen3.5 (dense and MoE), OLMo Hybrid and Kimi Linear. In inference, all of a
layer between its projections becomes one call; otherwise only the delta rule is replaced.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from deltarule.compat._casts import call_with_any_types
from deltarule.compat._fused_layer import with_fused_path

__all__ = ["patch", "unpatch"]

# The module globals that layers call; before transformers 5, they call these attributes.
_GLOBALS = (
    "torch_chunk_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)
_ATTRIBUTES = ("chunk_gated_delta_rule", "recurrent_gated_delta_rule")

# On a patched layer: the attributes that were replaced, or None for one that it inherited.
_REPLACED = "_deltarule_replaced"


def patch(model: nn.Module) -> int:
    """Patches `model` in place, and no other. Returns its number of patched layers.

    Raises:
        ValueError: if it has no layer that deltarule can run.
    """
    patched = 0
    for layer in _modules(model):
        if _REPLACED not in vars(layer) and (replacements := _replacements(layer)):
            vars(layer)[_REPLACED] = {name: vars(layer).get(name) for name in replacements}
            vars(layer).update(replacements)
        patched += _REPLACED in vars(layer)
    if patched == 0:
        raise ValueError(
            "model: expected Gated DeltaNet or KDA layers (Qwen3-Next, Qwen3.5, OLMo Hybrid or "
            f"Kimi Linear), got a {type(model).__name__} with none"
        )
    return patched


def unpatch(model: nn.Module) -> int:
    """Undoes `patch`. Returns the number of layers restored."""
    layers = [layer for layer in _modules(model) if _REPLACED in vars(layer)]
    for layer in layers:
        for name, original in vars(layer).pop(_REPLACED).items():
            if original is None:
                del vars(layer)[name]
            else:
                vars(layer)[name] = original
    return len(layers)


def _modules(model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return list(model.modules())


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **model_keywords: object,
) -> tuple[Tensor, Tensor | None]:
    """Stands for transformers' chunked and recurrent functions, of both variants."""
    return call_with_any_types(
        query,
        key,
        value,
        g,
        beta,
        out_like=query,
        initial_state=initial_state,
        output_final_state=output_final_state,
        l2_norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
    )


def _replacements(layer: nn.Module) -> dict[str, Callable[..., Any]]:
    if all(name in vars(layer) for name in _ATTRIBUTES):
        return dict.fromkeys(_ATTRIBUTES, _delta_rule)
    forward: Any = type(layer).forward
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or set(code.co_names).isdisjoint(_GLOBALS):
        return {}
    # Accelerate's device hooks take over `forward` and call the layer's own under this name.
    name = "_old_forward" if "_old_forward" in vars(layer) else "forward"
    return {name: MethodType(with_fused_path(layer, _with_our_globals(forward)), layer)}


def _with_our_globals(function: FunctionType) -> FunctionType:
    """A copy of `function`, and of its decorators' wrappers, that calls `_delta_rule`."""
    namespace, closure = function.__globals__, function.__closure__
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        namespace = namespace | dict.fromkeys(_GLOBALS, _delta_rule)
        del namespace["__name__"]  # or torch.compile would look the globals up in that module
    else:
        cells = closure or ()
        if not any(cell.cell_contents is wrapped for cell in cells):
            raise ValueError(f"model: {function.__qualname__} has a decorator that hides its code")
        inner = CellType(_with_our_globals(wrapped))
        closure = tuple(inner if cell.cell_contents is wrapped else cell for cell in cells)
    copy = FunctionType(function.__code__, namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
