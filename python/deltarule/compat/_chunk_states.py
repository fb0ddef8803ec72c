"""The state that enters each chunk, which some originals return: a checkpoint at its start."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def sequence_lengths(q: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if cu_seqlens is None:
        return torch.full(q.shape[:1], q.shape[1], device=q.device)
    return cu_seqlens.diff()


def chunk_checkpoints(
    q: Tensor, cu_seqlens: Tensor | None, starts: Tensor, chunk_size: int, chunks: int | None = None
) -> tuple[Tensor, dict[str, Any]]:
    """Returns the states [chunks, ...], and the options with which a call completes them.

    `starts` are the sequences' starting states, whose type the result takes. Unless `chunks` gives
    their number, counting a packed batch's chunks waits for the device.
    """
    counts = (sequence_lengths(q, cu_seqlens).clamp_min(0) + chunk_size - 1) // chunk_size
    most = -(-q.shape[1] // chunk_size)
    if chunks is None:
        chunks = len(q) * most if cu_seqlens is None else int(counts.sum())
    first_slots = counts.cumsum(0) - counts
    states = starts.new_zeros((chunks + 1, *starts.shape[1:]))  # empty sequences go to the last
    states[torch.where(counts > 0, first_slots, chunks).clamp_max(chunks)] = starts
    later = torch.arange(1, max(most, 2), device=q.device).expand(len(counts), -1)
    return states[:chunks], {
        "checkpoints": states[:chunks],
        "checkpoint_positions": later * chunk_size,
        "checkpoint_slots": torch.where(later < counts[:, None], first_slots[:, None] + later, -1),
    }


def one_checkpoint(
    q: Tensor, cu_seqlens: Tensor | None, states: Tensor, positions: Tensor, chunk_size: int
) -> dict[str, Any]:
    """The options that store sequence n's state after `positions[n]` tokens in `states[n]`.

    As in the engines, only a position on a chunk boundary inside the sequence is stored.
    """
    lengths = sequence_lengths(q, cu_seqlens)
    stored = (positions > 0) & (positions < lengths) & (positions % chunk_size == 0)
    slots = torch.where(stored, torch.arange(len(lengths), device=q.device), -1)
    return {
        "checkpoints": states,
        "checkpoint_positions": positions[:, None],
        "checkpoint_slots": slots[:, None],
    }
