"""One backward call without autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deltarule import _eager, _native
from deltarule._options import INPUTS, TENSORS

Tensors = Sequence[Any]  # a tensor or None for each of TENSORS
# The output, the final state, and the history that goes with that state.
Results = tuple[Tensor, Tensor | None, Tensor | None]


def _split(tensors: Tensors, settings: dict[str, Any]) -> tuple[_eager.Inputs, dict[str, Any]]:
    q, k, v, g, beta, w, *rest = tensors
    return (q, k, v, g, beta, w), dict(zip(TENSORS[len(INPUTS) :], rest, strict=True)) | settings


def _run(run: Any, tensors: Tensors, settings: dict[str, Any]) -> Results:
    """No argument changes: the call updates a copy of the history."""
    inputs, options = _split(tensors, settings)
    if (history := options["conv_state"]) is not None:
        history = options["conv_state"] = history.clone(memory_format=torch.contiguous_format)
    out, state = run(inputs, options)
    return out, state, None if state is None else history


def forward(tensors: Tensors, settings: dict[str, Any]) -> Results:
    return _run(_eager.forward, tensors, settings)


def backward_settings(settings: dict[str, Any], extras: dict[str, Any]) -> dict[str, Any]:
    """After a forward with `faults`, a skipped sequence's gradients are zero too."""
    return settings | {"faults": extras["faults"]} if "faults" in extras else settings


def allocate_results(tensors: Tensors, settings: dict[str, Any]) -> Results:
    return _run(_eager.allocate_results, tensors, settings)


def allocate_gradients(tensors: Tensors, wanted: Sequence[bool]) -> list[Tensor | None]:
    return [
        torch.empty_like(tensor, memory_format=torch.contiguous_format) if needed else None
        for tensor, needed in zip(tensors, wanted, strict=False)
    ]


def backward(
    tensors: Tensors,
    settings: dict[str, Any],
    d_results: Sequence[Tensor | None],
    gradients: Sequence[Tensor | None],
) -> str:
    """Fills `gradients`, a tensor or None for each of DIFFERENTIABLE. Returns the kernel's name."""
    d_out, *d_states = d_results
    if d_out is None:
        v = tensors[INPUTS.index("v")]
        d_out = v.new_zeros(v.shape[-1]).expand(v.shape)
    return _native.backward(*_split(tensors, settings), (d_out, *d_states, *gradients))
