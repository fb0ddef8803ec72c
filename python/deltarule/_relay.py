"""Passes a state along a chain of ranks, each of which maps S to M S + N, in log2 rounds.

A map is one tensor, [N | M]. That of a chain's first rank is N alone.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class States(NamedTuple):
    """What travels along a chain."""

    shape: tuple[int, int, int, int]  # sequences, heads, K and V
    like: Tensor  # on their device
    dtype: torch.dtype
    precision: torch.dtype  # in which maps are multiplied

    def new(self, columns: int | None = None) -> Tensor:
        *leading, values = self.shape
        return self.like.new_empty((*leading, columns or values), dtype=self.dtype)


def relay(
    own: Tensor | None,
    states: States,
    incoming: range,
    outgoing: range,
    group: dist.ProcessGroup | None,
) -> Tensor | None:
    """The states that reach this rank along `incoming`.

    Its `own` map acts on the chain `outgoing`. Either chain may be empty. Chains share no
    arithmetic, and so no NaN.
    """
    rank = dist.get_rank(group)
    send = receive = None
    if own is not None:
        place = outgoing.index(rank)
        send = _compose(own, states, outgoing[:-1], place, group), outgoing[place + 1]
    if incoming:
        receive = states.new(), incoming[incoming.index(rank) - 1]
    return exchange(send, receive, group)


def _compose(
    own: Tensor, states: States, ranks: range, place: int, group: dist.ProcessGroup | None
) -> Tensor:
    """The state after this rank: a prefix scan whose reach doubles with each round."""
    sequences, heads, keys, values = states.shape
    own, reach = own.flatten(0, 1), 1
    while reach < len(ranks):
        send = (own, ranks[place + reach]) if place + reach < len(ranks) else None
        receive = None
        if place >= reach:  # a map that reaches back to the first rank is a constant
            width = values if place - reach < reach else values + keys
            receive = own.new_empty((sequences * heads, keys, width)), ranks[place - reach]
        if (earlier := exchange(send, receive, group)) is not None:
            own = _after(own, earlier, values, states.precision)
        reach *= 2
    return own.view(states.shape)


def _after(later: Tensor, earlier: Tensor, values: int, precision: torch.dtype) -> Tensor:
    if later.dtype != precision:
        return _after(later.to(precision), earlier.to(precision), values, precision).to(later.dtype)
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(later.device.type):
        with torch.autocast(later.device.type, enabled=False):
            return _after(later, earlier, values, precision)
    constant, transition = later.split_with_sizes((values, later.shape[1]), 2)
    if earlier.shape[2] == values:
        return torch.baddbmm(constant, transition, earlier)
    product = torch.bmm(transition, earlier)
    product.narrow(2, 0, values).add_(constant)
    return product


def exchange(
    send: tuple[Tensor, int] | None,
    receive: tuple[Tensor, int] | None,
    group: dist.ProcessGroup | None,
) -> Tensor | None:
    """Sends a tensor to one rank, while it fills and returns a contiguous one from another."""
    group = group or dist.group.WORLD
    assert group is not None
    # Gloo's sends take host memory only.
    device = torch.device("cpu") if dist.get_backend(group) == "gloo" else None
    operations = []
    if send is not None:
        peer = dist.get_global_rank(group, send[1])
        operations.append(dist.P2POp(dist.isend, send[0].to(device).contiguous(), peer, group))
    if receive is not None:
        peer = dist.get_global_rank(group, receive[1])
        buffer = receive[0] if device is None else torch.empty_like(receive[0], device=device)
        operations.append(dist.P2POp(dist.irecv, buffer, peer, group))
    for request in dist.batch_isend_irecv(operations) if operations else ():
        request.wait()
    return None if receive is None else receive[0].copy_(buffer)
