"""A model of context parallelism on many GPUs, from times measured on one.

It runs the busiest rank's real forward and backward, with each exchange replaced by nothing, and
then adds what those exchanges would take on a network of the given latency and bandwidth.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

import deltarule
from bench.row import TOKEN_INPUTS, Inputs, Row
from bench.rows_forward import KIMI, QWEN
from deltarule import _relay, distributed

Message = tuple[torch.Tensor, int] | None


def training_step(function: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
    leaves = [inputs[name].requires_grad_() for name in TOKEN_INPUTS if name in inputs]
    d_out = inputs["v"].detach()
    return lambda: torch.autograd.grad(function(**inputs)[0], leaves, d_out)


def seconds(step: Callable[[], Any], device: str, repeats: int = 3) -> float:
    times = []
    for _ in range(4):  # the first warms up
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / repeats)
    return statistics.median(times[1:])


def busiest_rank(inputs: Inputs, ranks: int, device: str) -> tuple[float, list[int]]:
    """A middle rank's seconds of computing, and the bytes of each exchange that it waits for."""
    sizes: list[int] = []

    def exchange(send: Message, receive: Message, _group: Any) -> torch.Tensor | None:
        sizes.append(max((message[0].nbytes for message in (send, receive) if message), default=0))
        return None if receive is None else torch.zeros_like(receive[0])

    step = training_step(distributed.gated_delta_rule, inputs)
    with (
        mock.patch.object(_relay, "_exchange", exchange),
        mock.patch.object(dist, "get_rank", lambda _group: ranks // 2),
        mock.patch.object(dist, "get_world_size", lambda _group: ranks),
    ):
        step()
        one_step = [size for size in sizes if size]
        return seconds(step, device), one_step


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
        "| Tokens a GPU | GPUs | Alone, us | A rank, us | Network (model), us | Speed-up (model) |"
    )
    print("|---|---|---|---|---|---|")
    heads = QWEN if options.variant == "gdn" else KIMI
    for tokens in options.tokens:
        inputs = Row("", options.variant, heads, (tokens,), device=options.device).make_inputs(0)
        alone = seconds(training_step(deltarule.gated_delta_rule, inputs), options.device)
        for ranks in options.ranks:
            computing, sizes = busiest_rank(inputs, ranks, options.device)
            network = sum(1e-6 * options.latency + 1e-9 * n / options.bandwidth for n in sizes)
            times = " | ".join(f"{1e6 * part:.0f}" for part in (alone, computing, network))
            speed_up = ranks * alone / (computing + network)
            print(f"| {tokens} | {ranks} | {times} | {speed_up:.1f} |", flush=True)


if __name__ == "__main__":
    main()
