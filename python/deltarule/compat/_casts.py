"""The call, with the types of the originals: any mix of floats, and no cast under autocast."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deltarule import _autograd, _eager, gated_delta_rule
from deltarule.compat._errors import Names, refuse, refuse_type, rename

Inputs = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]  # q to w

_NARROW = (torch.bfloat16, torch.float16)


def call(inputs: Inputs, options: dict[str, Any], names: Names) -> tuple[Tensor, Any]:
    """Consumes `options`."""
    try:
        if not _autograd.is_involved(inputs, options):  # spares a decode step some microseconds
            return _eager.forward(inputs, options)
        device = "cuda" if inputs[0].is_cuda else "cpu"
        if not torch.is_autocast_enabled(device):
            return gated_delta_rule(*inputs, **options)
        with torch.autocast(device, enabled=False):
            return gated_delta_rule(*inputs, **options)
    except (TypeError, ValueError) as error:
        rename(error, names)
        raise


def widened_unless(tensor: Any, narrow: torch.dtype | None) -> Any:
    """Widens 16-bit floats of any other type, which is exact. The call refuses what else is odd."""
    if isinstance(tensor, Tensor) and tensor.dtype != narrow and tensor.dtype in _NARROW:
        return tensor.float()
    return tensor


def as_float32(tensor: Tensor, name: str) -> Tensor:
    """For arithmetic before the call, which must not hide a type that the call would refuse."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in (torch.float32, *_NARROW):
        raise refuse_type(name, "a torch.Tensor of float32, bfloat16 or float16", tensor)
    return tensor.float()


def parameter(tensor: Tensor, name: str, shape: Sequence[int]) -> Tensor:
    """A gate's parameter as float32 of `shape`. The originals take it with any axes."""
    tensor = as_float32(tensor, name)
    if tensor.numel() != math.prod(shape):
        raise refuse(name, f"{math.prod(shape)} elements", f"shape {list(tensor.shape)}")
    return tensor.reshape(shape)


def of_one_type(inputs: Inputs, names: Names) -> Inputs:
    """Widens to float32 only what the library would refuse."""
    q, k, v, g, beta, w = inputs
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor):
            raise refuse_type(names.get(name, name), "a torch.Tensor", tensor)
    if k.dtype != q.dtype or v.dtype != q.dtype:
        q, k, v = (widened_unless(tensor, None) for tensor in (q, k, v))
    g, beta, w = (widened_unless(gate, q.dtype) for gate in (g, beta, w))
    return q, k, v, g, beta, w


def call_with_any_types(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    w: Tensor | None = None,
    *,
    out_like: Tensor,
    initial_state: Tensor | None,
    names: Names | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output has `out_like`'s type."""
    names = names or {}
    inputs = of_one_type((q, k, v, g, beta, w), names)
    options["initial_state"] = widened_unless(initial_state, torch.bfloat16)
    out, state = call(inputs, options, names)
    return out if out_like.dtype == out.dtype else out.to(out_like.dtype), state
