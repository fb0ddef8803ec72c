"""The state that enters a chunk, which some originals return: a checkpoint at its start."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def sequence_lengths(q: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Bad offsets are the call's to report. Here they only must not size or index anything."""
    if cu_seqlens is None:
        return torch.full(q.shape[:1], q.shape[1], device=q.device)
    return cu_seqlens.long().diff().clamp(0, q.shape[1])


class Chunks:
    """A batch's chunks, numbered from those of its first sequence on."""

    def __init__(self, k: Tensor, cu_seqlens: Tensor | None, size: int) -> None:
        self._k, self._size, self._packed = k, size, cu_seqlens is not None
        self._most = -(-k.shape[1] // size)
        self._counts = (sequence_lengths(k, cu_seqlens) + size - 1) // size
        self.offsets = pad(self._counts.cumsum(0), (1, 0))

    def count(self) -> int:
        """Counting a packed batch's chunks waits for the device."""
        return int(self.offsets[-1]) if self._packed else len(self._k) * self._most

    def bound(self) -> int:
        return self._most + len(self._counts) if self._packed else self.count()

    def checkpoints(
        self, chunks: Tensor, starts: Tensor, padding: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Any]]:
        """The states that enter `chunks`, which rise, and the options for a call to complete them.

        `starts` are the sequences' starting states, which stay in all chunks of a `padding` one.
        Whatever else the call does not write is NaN.
        """
        owners = torch.searchsorted(self.offsets[1:], chunks, right=True)
        known = chunks == self.offsets[owners]
        if padding is not None:
            known |= pad(padding, (0, 1))[owners]
        stored = starts.to(torch.bfloat16 if self._k.dtype == torch.bfloat16 else torch.float32)
        unknown = stored.new_full((1, *starts.shape[1:]), torch.nan)
        states = torch.cat([stored, unknown])[owners.where(known, len(starts))]
        columns = min(len(chunks), self._most - 1)
        if columns < 1:
            return states, {}
        firsts = self.offsets[:-1, None]
        slots = torch.searchsorted(chunks, firsts + 1) + torch.arange(columns, device=starts.device)
        within = chunks[slots.clamp_max(len(chunks) - 1)] - firsts
        used = (slots < len(chunks)) & (within < self._counts[:, None])
        return states, {
            "checkpoints": states,
            "checkpoint_positions": within.where(used, 0) * self._size,
            "checkpoint_slots": slots.where(used, -1),
        }


def by_batch(states: Tensor, k: Tensor) -> Tensor:
    """Every chunk's state as the originals return it: [B, chunks, ...], of k's type."""
    return states.to(k.dtype).view(len(k), len(states) // max(len(k), 1), *states.shape[1:])


def one_checkpoint(
    lengths: Tensor, states: Tensor, positions: Tensor, chunk_size: int
) -> dict[str, Any]:
    """The options that store sequence n's state after `positions[n]` tokens in `states[n]`.

    As in the engines, only a position on a chunk boundary inside the sequence is stored. One past
    its end goes to the call too, which reports it.
    """
    inside = (positions > 0) & (positions < lengths) & (positions % chunk_size == 0)
    sequences = torch.arange(len(lengths), device=lengths.device)
    return {
        "checkpoints": states,
        "checkpoint_positions": positions[:, None],
        "checkpoint_slots": sequences.where(inside | (positions > lengths), -1)[:, None],
    }
