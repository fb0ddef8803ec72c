"""q, k and v as views of one packed projection."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from deltarule import _projection


def split_heads(
    mixed: Tensor, heads: tuple[int, int], dims: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """From [B, T, 2 H K + HV V], or [B, 2 H K + HV V] for one token, given (H, HV) and (K, V).

    `as_strided` makes each view in one step, which matters in a decode step's few microseconds.
    """
    *rows, _ = mixed.shape
    *row_strides, step = mixed.stride()
    if len(rows) == 1:
        rows, row_strides = [rows[0], 1], row_strides * 2
    start, key_channels = mixed.storage_offset(), heads[0] * dims[0] * step
    keys = (*rows, heads[0], dims[0]), (*row_strides, dims[0] * step, step)
    values = (*rows, heads[1], dims[1]), (*row_strides, dims[1] * step, step)
    return (
        mixed.as_strided(*keys, start),
        mixed.as_strided(*keys, start + key_channels),
        mixed.as_strided(*values, start + 2 * key_channels),
    )


def split_trained_heads(
    mixed: Tensor, heads: tuple[int, int], dims: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """`split_heads` of a [B, T, C] projection that may need a gradient."""
    split: Any = _Split.apply if mixed.requires_grad else split_heads
    q, k, v = split(mixed, heads, dims)
    return q, k, v


class _Split(torch.autograd.Function):
    """PyTorch would give each of the three a whole projection's gradient, and add those."""

    @staticmethod
    def forward(ctx: Any, mixed: Tensor, heads: tuple[int, int], dims: tuple[int, int]) -> Any:
        return split_heads(mixed, heads, dims)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if not torch.is_grad_enabled() and _projection.are_one_projection(gradients):
            return _projection.joined(gradients), None, None
        return torch.cat([gradient.flatten(2) for gradient in gradients], dim=2), None, None
