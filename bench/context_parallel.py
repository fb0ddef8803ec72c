"""A model of context parallelism on many GPUs, from times measured on one.

It runs the busiest rank's real forward and backward, with each exchange replaced by nothing, and
then adds what those exchanges would take on a network of the given latency and bandwidth.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import deltarule
from bench.row import TOKEN_INPUTS, Inputs, Row
from bench.rows_forward import KIMI, QWEN
from bench.timing import time_row
from deltarule import _relay, distributed

Message = tuple[torch.Tensor, int] | None


def training_step(function: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
    leaves = [inputs[name].requires_grad_() for name in TOKEN_INPUTS if name in inputs]
    d_out = inputs["v"].detach()
    return lambda: torch.autograd.grad(function(**inputs)[0], leaves, d_out)


@contextlib.contextmanager
def middle_rank(ranks: int) -> Iterator[list[int]]:
    """Makes this process the busiest of `ranks`. The list gets the bytes of each exchange."""
    sizes: list[int] = []

    def exchange(send: Message, receive: Message, _group: Any) -> torch.Tensor | None:
        sizes.append(max((message[0].nbytes for message in (send, receive) if message), default=0))
        return None if receive is None else receive[0].zero_()

    with (
        mock.patch.object(_relay, "exchange", exchange),
        mock.patch.object(dist, "get_rank", lambda _group: ranks // 2),
        mock.patch.object(dist, "get_world_size", lambda _group: ranks),
    ):
        yield sizes


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.context_parallel", description=__doc__)
    add = parser.add_argument
    add("--variant", choices=["gdn", "kda", "gdn2"], default="gdn")
    add("--tokens", type=int, nargs="+", default=[8192, 65536], help="on each GPU")
    add("--ranks", type=int, nargs="+", default=[4, 8, 16, 64], help="at least 3")
    add("--latency", type=float, default=20, help="microseconds for each exchange")
    add("--bandwidth", type=float, default=40, help="GB/s into each GPU")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    if min(options.ranks) < 3 or min(options.tokens) < 1 or options.bandwidth <= 0:
        parser.error("expected at least 3 ranks, at least 1 token and a positive bandwidth")

    print(
        "| Tokens a GPU | GPUs | Alone, us | A rank, us | The same in a CUDA graph, us "
        "| Network (model), us | Speed-up (model) |"
    )
    print("|---|---|---|---|---|---|---|")
    for tokens in options.tokens:
        heads = QWEN if options.variant == "gdn" else KIMI
        graph = Row("", options.variant, heads, (tokens,), device=options.device)
        eager = dataclasses.replace(graph, timing="eager")
        inputs = eager.make_inputs(0)
        alone = time_row(eager, [training_step(deltarule.gated_delta_rule, inputs)])
        for ranks in options.ranks:
            step = training_step(distributed.gated_delta_rule, inputs)
            with middle_rank(ranks) as sizes:
                step()
                network = sum(options.latency + 1e-3 * n / options.bandwidth for n in sizes if n)
                computing = time_row(eager, [step])
                captured = time_row(graph, [step]) if options.device != "cpu" else math.nan
            times = " | ".join(f"{part:.0f}" for part in (alone, computing, captured, network))
            speed_up = ranks * alone / (computing + network)
            print(f"| {tokens} | {ranks} | {times} | {speed_up:.1f} |", flush=True)


if __name__ == "__main__":
    main()
