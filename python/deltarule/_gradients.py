"""One backward call without autograd, and the options that have a gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deltarule import _eager, _native

INPUTS = ("q", "k", "v", "g", "beta", "w")
# In the order of deltarule_gradients.
DIFFERENTIABLE = (*INPUTS, "a_log", "dt_bias", "initial_state")
TENSORS = (*DIFFERENTIABLE, "cu_seqlens")
# The options that the forward and the backward both take, with their types in an operator schema.
SETTINGS = {
    "scale": "float",
    "state_layout": "str",
    "head_mapping": "str",
    "l2_norm": "bool",
    "gate_activation": "str",
    "gate_lower_bound": "float",
    "gate_cap": "float",
    "beta_activation": "str",
    "invariant": "bool",
    "algorithm": "str",
    "isa": "str",
    "threads": "int",
}

Tensors = Sequence[Any]  # a tensor or None for each of TENSORS


def _split(tensors: Tensors, settings: dict[str, Any]) -> tuple[_eager.Inputs, dict[str, Any]]:
    q, k, v, g, beta, w, *rest = tensors
    return (q, k, v, g, beta, w), dict(zip(TENSORS[len(INPUTS) :], rest, strict=True)) | settings


def forward(tensors: Tensors, settings: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    return _eager.forward(*_split(tensors, settings))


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
