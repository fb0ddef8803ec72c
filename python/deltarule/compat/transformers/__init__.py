"""Runs a transformers model's Gated DeltaNet and KDA layers on deltarule.

A layer whose code is recognised becomes its projections and one call, in inference and in training.
In every other case the layer runs its own code, with the recurrence replaced. So do the delta-rule
layers of flash-linear-attention (FLA).
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch import nn
from transformers import Cache

from deltarule.compat.transformers import _layer, _stack

__all__ = ["Route", "explain", "patch", "unpatch"]


class Route(NamedTuple):
    """The way that a layer runs and, unless it is fused, why."""

    way: Literal["fused", "recurrence", "unpatched"]
    reason: str = ""


def patch(model: nn.Module) -> int:
    """Patches `model` in place, and no other. Returns its number of patched layers.

    Raises:
        ValueError: if it has no delta-rule layer, or one that deltarule cannot run. Nothing has
            been changed.
    """
    layers = _layers(model)
    if not layers:
        raise ValueError(
            "model: expected delta-rule layers of transformers or FLA, got a "
            f"{type(model).__name__} with none"
        )
    classes = [_layer.patched_class_of(layer) for layer in layers.values()]
    for layer, patched in zip(layers.values(), classes, strict=True):
        _layer.set_class(layer, patched)
    _stack.add_hooks(model, layers)
    return len(layers)


def unpatch(model: nn.Module) -> int:
    """Undoes `patch`. Returns the number of layers restored."""
    layers = [layer for layer in _layers(model).values() if _layer.is_patched(layer)]
    classes = [_layer.original_class_of(layer) for layer in layers]
    for layer, original in zip(layers, classes, strict=True):
        _layer.set_class(layer, original)
    _stack.remove_hooks(model)
    return len(layers)


def explain(model: nn.Module, cache: Cache | None = None) -> dict[str, Route]:
    """How each delta-rule layer, by name, runs in eager inference, with `cache` if one is given.

    A fused layer replaces only its recurrence under `torch.compile`, and with gradients on if it
    continues a cache.
    """
    routes = {}
    for name, layer in _layers(model).items():
        if not _layer.is_patched(layer):
            routes[name] = Route("unpatched", "patch has not been called on it")
        elif _layer.is_overridden(layer):
            routes[name] = Route("unpatched", "its forward has been replaced since patch")
        elif reason := _layer.obstacle(layer, cache):
            routes[name] = Route("recurrence", reason)
        else:
            routes[name] = Route("fused")
    return routes


def _layers(model: object) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    return {name: module for name, module in model.named_modules() if _layer.is_layer(module)}
