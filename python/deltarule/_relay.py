"""Passes a state along a chain of ranks, each of which maps S to M S + N, in log2 rounds."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor


def relay(
    transition: Tensor | None,
    constant: Tensor | None,
    like: Tensor,
    incoming: range,
    outgoing: range,
    group: dist.ProcessGroup | None,
) -> Tensor | None:
    """The state that reaches this rank along `incoming`, shaped as `like`.

    This rank's own map, `transition` and `constant`, acts on the chain `outgoing`, whose first rank
    has no transition. Either chain may be empty. Chains share no arithmetic, and so no NaN.
    """
    rank = dist.get_rank(group)
    send = receive = None
    if constant is not None:
        place = outgoing.index(rank)
        send = _compose(transition, constant, outgoing[:-1], place, group), outgoing[place + 1]
    if incoming:
        receive = like, incoming[incoming.index(rank) - 1]
    return _exchange(send, receive, group)


def _compose(
    transition: Tensor | None,
    constant: Tensor,
    ranks: range,
    place: int,
    group: dist.ProcessGroup | None,
) -> Tensor:
    """The state after this rank: a prefix scan whose reach doubles with each round."""
    *leading, keys, values = constant.shape
    own = constant if transition is None else torch.cat([constant, transition], dim=-1)
    reach = 1
    while reach < len(ranks):
        send = (own, ranks[place + reach]) if place + reach < len(ranks) else None
        receive = None
        if place >= reach:  # a map that reaches back to the first rank is a constant
            width = values if place - reach < reach else values + keys
            receive = own.new_empty((*leading, keys, width)), ranks[place - reach]
        if (earlier := _exchange(send, receive, group)) is not None:
            # float64 keeps autocast and TF32 out of it.
            product = own[..., values:].double() @ earlier.double()
            product[..., :values] += own[..., :values]
            own = product.to(own.dtype)
        reach *= 2
    return own


def _exchange(
    send: tuple[Tensor, int] | None,
    receive: tuple[Tensor, int] | None,
    group: dist.ProcessGroup | None,
) -> Tensor | None:
    """Sends a tensor to one rank, while it receives one like the other tensor from another."""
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
        buffer = receive[0].new_empty(receive[0].shape, device=device)
        operations.append(dist.P2POp(dist.irecv, buffer, peer, group))
    for request in dist.batch_isend_irecv(operations) if operations else ():
        request.wait()
    return None if receive is None else buffer.to(receive[0].device)
