"""Replaces burn-gdn2's fused recurrent kernel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from deltarule import gated_delta_rule
from deltarule.compat._errors import refuse, refuse_type, rename

if TYPE_CHECKING:
    import numpy.typing as npt
    import torch

__all__ = ["fused_recurrent"]

ArrayT = TypeVar("ArrayT", "torch.Tensor", "npt.NDArray[Any]")

_NAMES = {"beta": "b", "initial_state": "state", "final_state": "state"}


def _four_axes(array: ArrayT, name: str) -> ArrayT:
    if not hasattr(array, "swapaxes"):
        raise refuse_type(name, "a torch.Tensor or a numpy.ndarray", array)
    if array.ndim != 4:
        raise refuse(name, "shape [B, heads, rows, channels]", str(list(array.shape)))
    return array


def fused_recurrent(
    q: ArrayT, k: ArrayT, v: ArrayT, g: ArrayT, b: ArrayT, w: ArrayT, state: ArrayT, scale: float
) -> ArrayT:
    """GDN-2 on head-major inputs. Updates `state` [B, HV, K, V] in place.

    q, k, the log decay g and the erase gate b are [B, H, T, K]. v, the write gate w and the
    returned output are [B, HV, T, V]. This is the published recurrence, which decays by key row
    and reads after the write; burn-gdn2's withdrawn kernel did neither, so its results differ.
    """
    inputs = {"q": q, "k": k, "v": v, "g": g, "b": b, "w": w}
    views = [_four_axes(array, name).swapaxes(1, 2) for name, array in inputs.items()]
    _four_axes(state, "state")
    out: ArrayT = np.empty(v.shape, v.dtype) if isinstance(v, np.ndarray) else v.new_empty(v.shape)
    try:
        gated_delta_rule(
            *views, initial_state=state, final_state=state, out=out.swapaxes(1, 2), scale=scale
        )
    except (TypeError, ValueError) as error:
        rename(error, _NAMES)
        raise
    return out
