"""One backward call without autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deltarule import _arrays, _eager, _native, _projection
from deltarule._options import INPUTS, TENSORS

Tensors = Sequence[Any]  # a tensor or None for each of TENSORS
# The output, the final state, the history that goes with it, and what is saved for the backward.
Results = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def _split(tensors: Tensors, settings: dict[str, Any]) -> tuple[_eager.Inputs, dict[str, Any]]:
    q, k, v, g, beta, w, *rest = tensors
    return (q, k, v, g, beta, w), dict(zip(TENSORS[len(INPUTS) :], rest, strict=True)) | settings


def _new_saved(inputs: _eager.Inputs, options: dict[str, Any]) -> Tensor | None:
    """Room for what passes between a layer's stages. A CPU computes that again, in fp32."""
    q, k, v, g, *_ = inputs
    stages = {"conv_weight": (q, k, v), "norm_gate": (v,)}
    parts = [x for name, own in stages.items() if options[name] is not None for x in own]
    # A caller's workspace has the size that `plan` gives for a call which saves nothing.
    if not parts or not q.is_cuda or "workspace" in options:
        return None
    is_activated = options.get("gate_activation") not in (None, "log_decay")
    if is_activated and g is not None and g.ndim == 4 and q.dtype == torch.bfloat16:
        parts.append(g)
    saved: Tensor = q.new_empty(sum(x.numel() for x in parts))
    return saved


def _prepare(tensors: Tensors, settings: dict[str, Any]) -> tuple[Any, dict[str, Any], Any]:
    """No argument changes: the call updates a copy of the history."""
    inputs, options = _split(tensors, settings)
    if (history := options["conv_state"]) is not None:
        options["conv_state"] = history.clone(memory_format=torch.contiguous_format)
    return inputs, options, _new_saved(inputs, options) if options.pop("saves", False) else None


def forward(tensors: Tensors, settings: dict[str, Any]) -> Results:
    """The setting `saves` says that a backward will follow."""
    inputs, options, saved = _prepare(tensors, settings)
    if saved is None:
        out, state = _eager.forward(inputs, options)
    else:
        out, state = _eager.allocate_results(inputs, options)
        _native.forward_saving(inputs, options, saved)
        if "faults" in options:
            _arrays.mark_written(options["faults"])
    return out, state, None if state is None else options["conv_state"], saved


def backward_settings(settings: dict[str, Any], extras: dict[str, Any]) -> dict[str, Any]:
    """After a forward with `faults`, a skipped sequence's gradients are zero too."""
    return settings | {"faults": extras["faults"]} if "faults" in extras else settings


def allocate_results(tensors: Tensors, settings: dict[str, Any]) -> Results:
    inputs, options, saved = _prepare(tensors, settings)
    out, state = _eager.allocate_results(inputs, options)
    return out, state, None if state is None else options["conv_state"], saved


def allocate_gradients(tensors: Tensors, wanted: Sequence[bool]) -> list[Tensor | None]:
    return [
        torch.empty_like(tensor, memory_format=torch.contiguous_format) if needed else None
        for tensor, needed in zip(tensors, wanted, strict=False)
    ]


def allocate_eager_gradients(tensors: Tensors, wanted: Sequence[bool]) -> list[Tensor | None]:
    """As `allocate_gradients`, but those of one projection need no copy to become its gradient."""
    if all(wanted[:3]) and _projection.are_one_projection(tensors[:3]):
        return [*_projection.empty_like(tensors[:3]), *allocate_gradients(tensors[3:], wanted[3:])]
    return allocate_gradients(tensors, wanted)


def backward(
    tensors: Tensors,
    settings: dict[str, Any],
    d_results: Sequence[Tensor | None],
    gradients: Sequence[Tensor | None],
    saved: Tensor | None = None,
) -> str:
    """Fills `gradients`, a tensor or None for each of DIFFERENTIABLE. Returns the kernel's name."""
    d_out, *d_states = d_results
    if d_out is None:
        v = tensors[INPUTS.index("v")]
        d_out = v.new_zeros(v.shape[-1]).expand(v.shape)
    return _native.backward(*_split(tensors, settings), (d_out, *d_states, saved, *gradients))
