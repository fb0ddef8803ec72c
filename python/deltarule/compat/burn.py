"""Replaces burn-gdn2's fused recurrent kernel."""

from __future__ import annotations

from deltarule import _arrays
from deltarule._api import gated_delta_rule
from deltarule._options import ArrayT

__all__ = ["fused_recurrent"]


def _token_major(array: ArrayT, name: str) -> ArrayT:
    _arrays.require_array(array, name)
    if array.ndim != 4:
        raise ValueError(f"{name}: expected shape [B, heads, T, channels], got {list(array.shape)}")
    return array.swapaxes(1, 2)


def fused_recurrent(
    q: ArrayT, k: ArrayT, v: ArrayT, g: ArrayT, b: ArrayT, w: ArrayT, state: ArrayT, scale: float
) -> ArrayT:
    """GDN-2 on head-major inputs. Updates `state` [B, HV, K, V] in place.

    q, k, the log decay g and the erase gate b are [B, H, T, K]. v, the write gate w and the
    returned output are [B, HV, T, V]. This is the published recurrence, which decays by key row
    and reads after the write; burn-gdn2's withdrawn kernel did neither, so its results differ.
    """
    inputs = {"q": q, "k": k, "v": v, "g": g, "b": b, "w": w}
    views = [_token_major(array, name) for name, array in inputs.items()]
    _arrays.require_array(state, "state")
    out: ArrayT = _arrays.empty_like(v, "v")
    gated_delta_rule(
        *views, out=out.swapaxes(1, 2), initial_state=state, final_state=state, scale=scale
    )
    return out
