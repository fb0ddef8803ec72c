"""Gated DeltaProduct as a gated delta rule over its steps.

A token's first step decays and its last one reads. k, v and beta already have a row for each step,
so only q, g and the output are copied.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from deltarule import _autograd, _eager

# For each activation, the gate that does not decay. It fits float16.
_NO_DECAY = {None: 0.0, "log_decay": 0.0, "softplus": -6e4}
# Below this, a copy costs less than choosing how to make it.
_FEWEST_ELEMENTS = 1 << 20


def as_steps(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    steps: int,
    options: dict[str, Any],
) -> _eager.Inputs:
    """The inputs with a row for each step. Makes `options` count steps too."""
    _check(inputs, steps)
    q, k, v, g, beta = inputs
    activation = options.get("gate_activation")
    if activation not in _NO_DECAY:
        raise ValueError(f"gate_activation: expected 'log_decay' or 'softplus', got {activation!r}")
    if steps == 1:
        return q, k, v, g, beta, None
    if options.get("cu_seqlens") is not None:
        options["cu_seqlens"] = _step_offsets(options, q, steps)
    if g is not None and _takes_single_decay((q, k, v, g, beta, None), options):
        g, options["single_decay"] = g.expand(-1, steps, -1), True
    elif g is not None:
        g = pad(g[:, :, None], (0, 0, 0, steps - 1), value=_NO_DECAY[activation]).flatten(1, 2)
    # A decode's steps can share its one query, with no copy.
    q = q.expand(-1, steps, -1, -1) if q.shape[1] == 1 else _spread(q, steps)
    return q, k, v, g, beta, None


def decode_output(inputs: _eager.Inputs, steps: int, options: dict[str, Any]) -> Tensor | None:
    """For a decode, an `out` whose last steps are contiguous, and so need no copy."""
    v: Tensor = inputs[2]
    if v.shape[1] != steps or _autograd.is_involved(inputs, options):
        return None
    return v.new_empty(steps, len(v), *v.shape[2:]).transpose(0, 1)


def last_steps(rows: Tensor, steps: int) -> Tensor:
    """[B, T, ...] from [B, T steps, ...]."""
    last = rows[:, steps - 1 :: steps]
    if _is_worth_words(rows) and not last.is_contiguous():
        return _LastSteps.apply(rows, steps)  # type: ignore[no-any-return]
    return last.contiguous()


def _takes_single_decay(inputs: _eager.Inputs, options: dict[str, Any]) -> bool:
    """In a small decode, a copy of g would take as long as the recurrence."""
    return (
        inputs[0].shape[1] == 1
        and options.get("cu_seqlens") is None
        and options.get("algorithm") != "chunked"
        and not options.get("invariant")
        and not _autograd.is_involved(inputs, options)
    )


def _spread(rows: Tensor, steps: int) -> Tensor:
    """The transpose of `last_steps`: zeros in the other steps."""
    if _is_worth_words(rows):
        return _Spread.apply(rows, steps)  # type: ignore[no-any-return]
    return pad(rows[:, :, None], (0, 0, 0, 0, steps - 1, 0)).flatten(1, 2)


def _check(inputs: tuple[Any, ...], steps: int) -> None:
    """The call would state these shapes in steps."""
    if isinstance(steps, bool) or not isinstance(steps, int):
        raise TypeError(f"num_householder: expected an integer, got {type(steps).__name__}")
    if steps < 1:
        raise ValueError(f"num_householder: expected at least 1, got {steps}")
    for name, tensor in zip(("q", "k", "v", "g", "beta"), inputs, strict=True):
        is_gate = name in ("g", "beta")
        if is_gate and tensor is None:
            continue
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            kind = getattr(tensor, "dtype", type(tensor).__name__)
            raise TypeError(f"{name}: expected a torch.Tensor of floats, got {kind}")
        if tensor.ndim != (rank := 3 if is_gate else 4):
            raise ValueError(f"{name}: expected {rank} axes, got shape {list(tensor.shape)}")
        batch, tokens = inputs[0].shape[:2]
        rows = tokens if name in ("q", "g") else tokens * steps
        if tensor.shape[:2] != (batch, rows):
            raise ValueError(
                f"{name}: expected shape [{batch}, {rows}, ...] for q's {tokens} tokens and "
                f"num_householder={steps}, got {list(tensor.shape)}"
            )


def _is_eager(tensor: Tensor) -> bool:
    return not (_autograd._is_recorded(tensor) or torch._C._are_functorch_transforms_active())


def _step_offsets(options: dict[str, Any], q: Tensor, steps: int) -> Tensor:
    cu_seqlens = options["cu_seqlens"]
    tokens = q.shape[1]
    is_list = isinstance(cu_seqlens, list | tuple)
    offsets = _autograd._as_indices(cu_seqlens, "cu_seqlens", q) if is_list else cu_seqlens
    if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int32, torch.int64):
        kind = getattr(offsets, "dtype", type(offsets).__name__)
        raise TypeError(f"cu_seqlens: expected a list or a tensor of int32 or int64, got {kind}")
    is_on_host = _is_eager(q) and (is_list or offsets.is_cpu)
    if is_on_host and offsets.ndim == 1 and options.get("faults") is None:
        _check_offsets(cu_seqlens if is_list else offsets.tolist(), tokens)
    # A bad offset must stay bad, and not wrap around.
    return offsets.long().clamp(-1, tokens + 1) * steps


def _check_offsets(offsets: Sequence[int], tokens: int) -> None:
    """The call would state these in steps."""
    for entry, (begin, end) in enumerate(itertools.pairwise(offsets)):
        if not 0 <= begin <= end <= tokens:
            raise ValueError(
                f"cu_seqlens: expected offsets that rise from 0 to at most the {tokens} tokens, "
                f"got {begin} to {end} in entry {entry}"
            )


def _is_worth_words(rows: Tensor) -> bool:
    """PyTorch makes a strided copy an element at a time, so large ones go as 8-byte words."""
    return (
        _is_eager(rows)
        and rows.numel() >= _FEWEST_ELEMENTS
        and torch.autograd.forward_ad._current_level < 0
        and type(rows) is Tensor
        and rows.stride(-1) == 1
        and all(
            count * rows.itemsize % 8 == 0
            for count in (rows.shape[-1], rows.storage_offset(), *rows.stride()[:-1])
        )
        and rows.data_ptr() % 8 == 0
    )


class _LastSteps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, steps: int) -> Tensor:
        ctx.steps = steps
        last = rows.new_empty(len(rows), rows.shape[1] // steps, *rows.shape[2:])
        last.view(torch.int64).copy_(rows.view(torch.int64)[:, steps - 1 :: steps])
        return last

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _spread(gradient, ctx.steps), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, steps: int) -> Tensor:
        ctx.steps = steps
        batch, tokens, *head = rows.shape
        spread = rows.new_empty(batch, tokens * steps, *head)
        words = spread.view(torch.int64).unflatten(1, (tokens, steps))
        words[:, :, :-1].zero_()
        words[:, :, -1].copy_(rows.view(torch.int64))
        return spread

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return last_steps(gradient, ctx.steps), None
