"""Checks of the tensors that a drop-in handles itself. The call checks all the others.

No drop-in indexes a tensor with a caller's index that it has not made safe: on a GPU, PyTorch
answers a bad one with an assertion that ends the process's use of the device.
"""

from __future__ import annotations

import torch
from torch import Tensor

from deltarule.compat._errors import refuse, refuse_type

_INDEX_TYPES = (torch.int32, torch.int64)


def require_rank(tensor: Tensor | None, name: str, axes: str, *, optional: bool = True) -> None:
    """The call picks the variant from the gates' ranks, where an original stands for one."""
    if isinstance(tensor, Tensor):
        if tensor.ndim != axes.count(",") + 1:
            raise refuse(name, f"shape {axes}", str(list(tensor.shape)))
    elif tensor is not None or not optional:
        raise refuse_type(name, f"a torch.Tensor of shape {axes}", tensor)


def require_batch(q: Tensor, v: Tensor) -> None:
    require_rank(q, "q", "[B, T, H, K]", optional=False)
    require_rank(v, "v", "[B, T, HV, V]", optional=False)


def require_indices(indices: Tensor, name: str, q: Tensor) -> None:
    if not isinstance(indices, Tensor) or indices.dtype not in _INDEX_TYPES:
        raise refuse_type(name, "a torch.Tensor of int32 or int64 indices", indices)
    if indices.device != q.device:
        raise refuse(name, f"the device of q, {q.device}", str(indices.device))


def sequence_count(q: Tensor, cu_seqlens: Tensor | None) -> int:
    if cu_seqlens is None:
        return q.shape[0]
    require_indices(cu_seqlens, "cu_seqlens", q)
    shape = cu_seqlens.shape
    if len(shape) != 1 or shape[0] == 0:
        raise refuse("cu_seqlens", "shape [N + 1]", str(list(shape)))
    if q.shape[0] != 1:
        raise refuse("q", "B=1 with cu_seqlens", str(q.shape[0]))
    return shape[0] - 1


def per_sequence(
    indices: Tensor, name: str, q: Tensor, count: int, ranks: tuple[int, ...] = (1,)
) -> Tensor:
    """The first `count` rows, since the engines' index buffers may be longer than the batch."""
    require_indices(indices, name, q)
    shape = indices.shape
    if len(shape) not in ranks or shape[0] < count or (len(shape) > 1 and shape[1] == 0):
        shapes = " or ".join(f"[{count}{', D' * (rank - 1)}]" for rank in ranks)
        raise refuse(name, f"shape {shapes}, or more rows", str(list(shape)))
    return indices if shape[0] == count else indices[:count]


def on_host(tensor: Tensor) -> bool:
    """Whether its values can be read without a wait for a device, or a break in a graph."""
    return not torch.compiler.is_compiling() and tensor.is_cpu


def refuse_on_host(bad: Tensor, indices: Tensor, name: str, expected: str) -> None:
    """Raises for the first `bad` entry if that needs no wait for a device.

    Otherwise the caller gives those sequences a slot past the pool, for the call to report.
    """
    if on_host(bad) and bad.any():
        entry = int(bad.nonzero()[0])
        raise refuse(name, expected, f"{int(indices[entry])} in entry {entry}")
