"""One backward call without autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deltarule import _eager, _native
from deltarule._options import INPUTS, TENSORS

Tensors = Sequence[Any]  # a tensor or None for each of TENSORS


def _split(tensors: Tensors, settings: dict[str, Any]) -> tuple[_eager.Inputs, dict[str, Any]]:
    q, k, v, g, beta, w, *rest = tensors
    return (q, k, v, g, beta, w), dict(zip(TENSORS[len(INPUTS) :], rest, strict=True)) | settings


def forward(tensors: Tensors, settings: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    return _eager.forward(*_split(tensors, settings))


def backward_settings(settings: dict[str, Any], extras: dict[str, Any]) -> dict[str, Any]:
    """After a forward with `faults`, a skipped sequence's gradients are zero too."""
    return settings | {"faults": extras["faults"]} if "faults" in extras else settings


def allocate_results(tensors: Tensors, settings: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    return _eager.allocate_results(*_split(tensors, settings))


def allocate_gradients(tensors: Tensors, wanted: Sequence[bool]) -> list[Tensor | None]:
    return [
        torch.empty_like(tensor, memory_format=torch.contiguous_format) if needed else None
        for tensor, needed in zip(tensors, wanted, strict=False)
    ]


def backward(
    tensors: Tensors,
    settings: dict[str, Any],
    d_out: Tensor | None,
    d_final_state: Tensor | None,
    gradients: Sequence[Tensor | None],
) -> str:
    """Fills `gradients`, a tensor or None for each of DIFFERENTIABLE. Returns the kernel's name."""
    if d_out is None:
        v = tensors[INPUTS.index("v")]
        d_out = v.new_zeros(v.shape[-1]).expand(v.shape)
    return _native.backward(*_split(tensors, settings), (d_out, d_final_state, *gradients))
