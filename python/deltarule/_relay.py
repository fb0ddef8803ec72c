"""Passes a state along a chain of ranks, each of which maps S to M S + N, in log2 rounds.

A map is one tensor, [N | M]. That of a chain's first rank is N alone. The state's gradient retraces
those rounds with the same M, so it travels alone.
"""

from __future__ import annotations

from collections.abc import Sequence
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
) -> tuple[Tensor | None, list[Tensor]]:
    """The states that reach this rank along `incoming`, and the M of each round that it took.

    Its `own` map acts on the chain `outgoing`. Either chain may be empty. Chains share no
    arithmetic, and so no NaN.
    """
    rank = dist.get_rank(group)
    transitions: list[Tensor] = []
    send = None
    if own is not None:
        own, transitions = _compose(own, states, outgoing[:-1], rank, group)
        send = own, rank + 1
    return exchange(send, (states.new(), rank - 1) if incoming else None, group), transitions


def relay_gradient(
    own: Tensor | None,
    transitions: Sequence[Tensor],
    states: States,
    outgoing: range,
    group: dist.ProcessGroup | None,
) -> Tensor | None:
    """The gradient of the states that left along `outgoing`.

    `own` is what this rank's tokens add to that of the states which reached it.
    """
    rank = dist.get_rank(group)
    send = None if own is None else (own, rank - 1)
    gradient = exchange(send, (states.new(), rank + 1) if outgoing else None, group)
    if gradient is None:
        return None
    ranks, total = outgoing[:-1], gradient.flatten(0, 1)
    buffer = torch.empty_like(total)
    for number in reversed(range(_rounds(ranks))):
        earlier, later = rank - 2**number, rank + 2**number
        send = None
        if earlier in ranks:
            send = _product(transitions[number].mT, total, states.precision), earlier
        receive = (buffer, later) if later in ranks else None
        if (addend := exchange(send, receive, group)) is not None:
            total.add_(addend)
    return gradient


def _rounds(ranks: range) -> int:
    return (len(ranks) - 1).bit_length()


def _compose(
    own: Tensor, states: States, ranks: range, rank: int, group: dist.ProcessGroup | None
) -> tuple[Tensor, list[Tensor]]:
    """The state after this rank: a prefix scan whose reach doubles with each round."""
    *_, keys, values = states.shape
    own, transitions = own.flatten(0, 1), []
    buffer = own.new_empty(own.shape)
    for number in range(_rounds(ranks)):
        earlier, later = rank - 2**number, rank + 2**number
        receive = None
        if earlier in ranks:  # a map that reaches back to the first rank is a constant
            is_map = earlier - 2**number in ranks
            receive = buffer if is_map else own.new_empty(len(own), keys, values), earlier
        before = exchange((own, later) if later in ranks else None, receive, group)
        if before is not None:
            constant, transition = own.split_with_sizes((values, keys), 2)
            transitions.append(transition)
            own = _product(transition, before, states.precision)
            own.narrow(2, 0, values).add_(constant)
    return own.view(states.shape), transitions


def _product(left: Tensor, right: Tensor, precision: torch.dtype) -> Tensor:
    if left.dtype != precision:
        return _product(left.to(precision), right.to(precision), precision).to(left.dtype)
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(left.device.type):
        with torch.autocast(left.device.type, enabled=False):
            return _product(left, right, precision)
    return torch.bmm(left, right)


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
