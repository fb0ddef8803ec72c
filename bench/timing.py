"""How calls are timed, and the ceilings that their floors come from. Times are microseconds."""

from __future__ import annotations

import collections
import functools
import itertools
import statistics
import time
from collections.abc import Sequence

import torch

from bench.row import Row, Run

_CPU_CACHE_BYTES = 512 << 20  # more than any last-level cache that one core sees
_GPU_BUDGET_US = 15_000
_CPU_BUDGET_US = 500_000


def input_sets(row: Row, moved_bytes: int) -> int:
    """How many sets of inputs to cycle through, so that none is still cached at its turn."""
    if row.timing == "graph":
        cache = torch.cuda.get_device_properties(row.device).L2_cache_size
        return min(max(2, -(-3 * cache // moved_bytes)), 64)
    return -(-2 * _CPU_CACHE_BYTES // moved_bytes) if row.timing == "dram" else 1


def time_row(row: Row, runs: Sequence[Run]) -> float:
    if row.timing == "graph":
        try:
            return _graph_time(runs)
        finally:
            torch.cuda.empty_cache()  # each graph has a memory pool of its own
    if row.timing == "host":
        return _host_time(runs[0])
    # A model enters autograd's device thread once for all of its layers. Once a call, waking that
    # thread and back can take longer than the kernels do.
    with torch.autograd.set_multithreading_enabled(False):
        return statistics.median(_wall_times(runs, row.device))


def _graph_time(runs: Sequence[Run]) -> float:
    """The median over replays of a graph of all the calls, each with outputs of its own."""
    # Several rounds dilute the gap between replays. Outputs are reused only a round later.
    calls = list(runs) * (8 if len(runs) > 2 else 3)
    results: collections.deque[object] = collections.deque(maxlen=len(runs))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for run in runs:  # peers work out and remember things that they cannot during a capture
            run()
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            results.extend(run() for run in calls)
        finally:
            graph.capture_end()

    def replay(times: int) -> list[float]:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(times + 1)]
        graph.replay()  # keeps the GPU busy while the timed replays are enqueued
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return [1e3 * start.elapsed_time(end) for start, end in itertools.pairwise(events)]

    replays = min(max(5, int(_GPU_BUDGET_US / replay(1)[0])), 100)
    return statistics.median(replay(replays)) / len(calls)


@torch.no_grad()
def _host_time(run: Run) -> float:
    """Bursts too short to fill the launch queue, so the host never waits for the GPU."""
    calls, bursts = 100, []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        bursts.append(1e6 * (time.perf_counter() - start) / calls)
    return statistics.median(bursts)


def _wall_times(runs: Sequence[Run], device: str) -> list[float]:
    budget = _CPU_BUDGET_US if device == "cpu" else 4 * _GPU_BUDGET_US
    calls = list(runs) * (1 if device == "cpu" else 12)
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        times.append(_cpu_burst(calls) if device == "cpu" else _gpu_burst(calls))
    return [total / len(calls) for total in times]


def _cpu_burst(calls: Sequence[Run]) -> float:
    start = time.perf_counter()
    for run in calls:
        run()
    return 1e6 * (time.perf_counter() - start)


def _gpu_burst(calls: Sequence[Run]) -> float:
    """As in a model, the GPU is already busy, and launches overlap kernels."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    calls[-1]()
    start.record()
    for run in calls:
        run()
    end.record()
    torch.cuda.synchronize()
    milliseconds: float = start.elapsed_time(end)
    return 1e3 * milliseconds


@functools.cache
def gpu_copy_rate() -> float:
    """Bytes read and written per microsecond by the faster of a large copy and a plain kernel."""
    copy_bytes = 1 << 30
    source, copy = torch.rand(2, copy_bytes // 4, device="cuda")
    runs: list[Run] = [lambda: copy.copy_(source), lambda: torch.neg(source, out=copy)]
    return 2 * copy_bytes / min(_graph_time([run]) for run in runs)


@functools.cache
def cpu_matmul_rate(threads: int) -> float:
    """fp32 operations per microsecond of PyTorch's faster matrix product: near the FMA peak."""
    size = 1024
    left, right, product = torch.rand(3, size, size)
    runs: list[Run] = [lambda: torch.mm(left, right, out=product)]
    if torch.backends.mkldnn.is_available():  # MKL leaves out AVX-512 on AMD's chips
        operands = left.to_mkldnn(), right.to_mkldnn()
        runs.append(lambda: torch.nn.functional.linear(*operands))
    return 2 * size**3 / min(min(_wall_times([run], "cpu")) for run in runs)


@functools.cache
def cpu_sweep_rate(threads: int, working_bytes: int) -> float:
    """Bytes read and written per microsecond when scaling that much memory in place."""
    values = torch.rand(working_bytes // 4)
    return 2 * values.nbytes / min(_wall_times([lambda: values.mul_(-1.0)], "cpu"))


def floor(row: Row, moved_bytes: int, sets: int) -> float | None:
    """The time that the bytes, or on a CPU also the arithmetic, take at this run's ceilings."""
    if row.timing == "host":
        return None
    if row.device != "cpu":
        return moved_bytes / gpu_copy_rate()
    threads = torch.get_num_threads()
    state_bytes = 4 * len(row.lengths) * row.heads[1] * row.dims[0] * row.dims[1]
    sweep = 2 * state_bytes / cpu_sweep_rate(threads, sets * state_bytes)
    return max(sweep, row.flops() / cpu_matmul_rate(threads))
