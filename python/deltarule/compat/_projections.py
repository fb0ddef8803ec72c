"""q, k and v as views of one packed projection."""

from __future__ import annotations

from torch import Tensor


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
