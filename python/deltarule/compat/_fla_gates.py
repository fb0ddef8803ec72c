"""The gate activations that flash-linear-attention exports beside its operators.

These are plain PyTorch. `use_gate_in_kernel=True` computes the same inside the call.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import softplus

from deltarule.compat._casts import as_float32, parameter

_LARGEST_LOG_RATE = 80.0  # the sigmoid is a step by then, and an infinite rate gives NaN gradients


def fused_gdn_gate(
    g: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The log decay `-exp(A_log) * softplus(g + dt_bias)`, for `g` [..., HV]."""
    channel = as_float32(g, "g")[..., None]
    return fused_kda_gate(channel, A_log, dt_bias, None, output_dtype)[..., 0]


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The same for `g` [..., HV, K], or `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`."""
    raw = as_float32(g, "g")
    if dt_bias is not None:
        raw = raw + parameter(dt_bias, "dt_bias", g.shape[-2:])
    log_rate = raw.new_zeros(()) if A_log is None else parameter(A_log, "A_log", (g.shape[-2], 1))
    if lower_bound is None:
        return (-log_rate.exp() * softplus(raw)).to(output_dtype)
    rate = log_rate.clamp_max(_LARGEST_LOG_RATE).exp()
    return (lower_bound * (rate * raw).sigmoid()).to(output_dtype)
