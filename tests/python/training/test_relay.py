"""The relay on more ranks than the tests can start processes for: here each is a thread."""

import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from deltarule import _relay

HEADS, KEYS, VALUES = 2, 3, 4


@pytest.mark.parametrize("ranks", [2, 3, 6, 9, 10, 17])
def test_a_state_and_its_gradient_reach_every_rank(ranks, monkeypatch):
    own = threading.local()
    wires = {pair: queue.SimpleQueue() for pair in itertools.permutations(range(ranks), 2)}

    def exchange(send, receive, _group):
        if send is not None:
            wires[own.rank, send[1]].put(send[0].clone())
        return receive and receive[0].copy_(wires[receive[1], own.rank].get(timeout=60))

    monkeypatch.setattr(_relay, "exchange", exchange)
    monkeypatch.setattr(dist, "get_rank", lambda _group: own.rank)
    maps = torch.randn(ranks, 1, HEADS, KEYS, VALUES + KEYS).double()
    constants, d_states = maps[..., :VALUES].clone().requires_grad_(), maps[..., KEYS:].flip(0)
    states = _relay.States((1, HEADS, KEYS, VALUES), maps, maps.dtype, maps.dtype)

    def run(rank):
        own.rank = rank
        incoming, outgoing = range(ranks * (rank > 0)), range(ranks * (rank < ranks - 1))
        own_map = maps[rank] if incoming else maps[rank, ..., :VALUES]
        state, taken = _relay.relay(own_map if outgoing else None, states, incoming, outgoing, None)
        d_state = d_states[rank] if incoming else None
        return state, _relay.relay_gradient(d_state, taken, states, outgoing, None)

    with ThreadPoolExecutor(ranks) as pool:
        received, returned = zip(*pool.map(run, range(ranks)), strict=True)
    expected = [constants[0]]
    for rank in range(1, ranks - 1):
        expected.append(maps[rank, ..., VALUES:] @ expected[-1] + constants[rank])
    torch.stack(expected).backward(d_states[1:])
    torch.testing.assert_close(torch.stack(received[1:]), torch.stack(expected))
    torch.testing.assert_close(torch.stack(returned[:-1]), constants.grad[:-1])
    assert all(wire.empty() for wire in wires.values())
