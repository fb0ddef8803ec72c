"""Passes the convolution's history to the next rank, and its gradient back.

A history goes only to a neighbour. A rank with too few tokens to fill one waits for its own first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from deltarule import _relay


class Link(NamedTuple):
    """A rank's place between its neighbours. Histories are [sequences, C, L]."""

    group: dist.ProcessGroup | None
    earlier: int | None  # the rank that the incoming sequence comes from
    later: int | None  # and that the outgoing one goes to
    incoming: slice  # among the histories
    outgoing: slice
    last_rows: slice  # of the outgoing sequence, at most L
    waits: bool  # the history that it sends holds some of the one that it receives


def _message(tensor: Tensor | None, rank: int | None) -> tuple[Tensor, int] | None:
    return None if tensor is None or rank is None else (tensor, rank)


def _room(like: Tensor, rank: int | None) -> tuple[Tensor, int] | None:
    return None if rank is None else (like.new_empty(like.shape), rank)


def receive(link: Link, inputs: Sequence[Tensor], histories: Tensor) -> None:
    """Fills in the incoming sequence's history. `inputs` are q, k and v."""
    wanted = _room(histories[link.incoming], link.earlier)
    if link.waits:
        histories[link.incoming] = _relay.exchange(None, wanted, link.group)  # type: ignore[assignment]
    last = None
    if link.later is not None:
        rows = torch.cat([x[:, link.last_rows].flatten(2) for x in inputs], dim=2).mT
        line = torch.cat([histories[link.outgoing], rows.to(histories.dtype)], dim=2)
        last = line[..., rows.shape[2] :]
    first = _relay.exchange(_message(last, link.later), None if link.waits else wanted, link.group)
    if first is not None:
        histories[link.incoming] = first


def return_gradient(link: Link, d_inputs: Sequence[Tensor], d_histories: Tensor) -> None:
    """Adds to these what later ranks owe them, and hands over the incoming history's."""
    owed = _message(d_histories[link.incoming], link.earlier)
    wanted = _room(d_histories[link.outgoing], link.later)
    d_last = _relay.exchange(None if link.waits else owed, wanted, link.group)
    if d_last is not None:
        columns = d_last.shape[2]
        d_line = torch.nn.functional.pad(d_last, (link.last_rows.stop - link.last_rows.start, 0))
        d_histories[link.outgoing] += d_line[..., :columns]
        sizes = [x.shape[2] * x.shape[3] for x in d_inputs]
        for x, d_rows in zip(
            d_inputs, d_line[..., columns:].split_with_sizes(sizes, 1), strict=True
        ):
            x[:, link.last_rows] += d_rows.mT.unflatten(2, x.shape[2:])
    if link.waits:
        _relay.exchange(owed, None, link.group)
    if link.earlier is not None:
        d_histories[link.incoming] = 0
