"""Gradients of q, k and v that lie in one buffer if these are slices of one projection."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


def are_one_projection(parts: Sequence[Tensor]) -> bool:
    """Whether these [B, T, heads, channels] lie side by side, and fill each row."""
    first = parts[0]
    if first.stride(1) == first.shape[2] * first.shape[3] or type(first) is not Tensor:
        return False
    offset, storage = first.storage_offset(), first.untyped_storage().data_ptr()
    for part in parts:
        layout = part.storage_offset(), part.stride(), part.untyped_storage().data_ptr()
        if layout != (offset, (*first.stride()[:2], part.shape[3], 1), storage):
            return False
        offset += part.shape[2] * part.shape[3]
    return bool(offset - first.storage_offset() == first.stride(1))


def joined(parts: Sequence[Tensor]) -> Tensor:
    """The [B, T, C] projection, for parts that are one."""
    first = parts[0]
    return first.as_strided((*first.shape[:2], first.stride(1)), (*first.stride()[:2], 1))


def empty_like(parts: Sequence[Tensor]) -> list[Tensor]:
    sizes = [part.shape[2] * part.shape[3] for part in parts]
    slices = parts[0].new_empty(*parts[0].shape[:2], sum(sizes)).split_with_sizes(sizes, -1)
    return [flat.view(part.shape) for flat, part in zip(slices, parts, strict=True)]
