"""The call for drop-ins whose originals take tensors of any mix of float types."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deltarule._api import gated_delta_rule


def widened_unless(tensor: Tensor | None, narrow: torch.dtype) -> Tensor | None:
    """A gate or a state is float32, or of one narrow type."""
    return tensor if tensor is None or tensor.dtype in (narrow, torch.float32) else tensor.float()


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
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Widens to float32 only what the library would refuse. The output has `out_like`'s type."""
    dtype = q.dtype
    if k.dtype != dtype or v.dtype != dtype or dtype == torch.float64:
        q, k, v, dtype = q.float(), k.float(), v.float(), torch.float32
    g, beta, w = widened_unless(g, dtype), widened_unless(beta, dtype), widened_unless(w, dtype)
    initial_state = widened_unless(initial_state, torch.bfloat16)
    out, state = gated_delta_rule(q, k, v, g, beta, w, initial_state=initial_state, **options)
    return out if out_like.dtype == out.dtype else out.to(out_like.dtype), state
