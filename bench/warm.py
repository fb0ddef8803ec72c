"""Compiles and tunes FLA's Triton kernels ahead of timing, on every core.

Left alone, Triton compiles each autotuning candidate in turn, which takes minutes a variant. Here
every worker walks all the rows without launching anything, and compiles the candidates that no
other has claimed. One process follows them and tunes. Both fill TRITON_CACHE_DIR, whose
`*.autotune.json` files alone spare a later run all but the winners' compilation.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from bench.row import Peer, Row

_MOST_WORKERS = 16  # each holds a CUDA context and one row's tensors
_TUNING_TOKENS = 8192


class _NotMeasuredError(Exception):
    """Keeps a worker's made-up timings out of the cache."""


def _compile_without_launching(claims: Path) -> None:
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    run, do_compile = JITFunction.run, JITFunction._do_compile
    check_disk_cache = Autotuner.check_disk_cache

    def compile_if_unclaimed(function: Any, key: object, *arguments: Any) -> None:
        name = hashlib.sha256(f"{function.cache_key}{key}".encode()).hexdigest()
        with contextlib.suppress(Exception):  # claimed already, or a candidate that does not fit
            (claims / name).mkdir()
            do_compile(function, key, *arguments)._init_handles()

    def read_cached_timings(tuner: Any, key: object, configs: object, tune: Any) -> bool:
        def tune_and_forget() -> None:
            tune()
            raise _NotMeasuredError

        with contextlib.suppress(_NotMeasuredError):
            check_disk_cache(tuner, key, configs, tune_and_forget)
        return True

    JITFunction._do_compile = compile_if_unclaimed
    JITFunction.run = lambda *args, **keywords: run(*args, **keywords | {"warmup": True})
    Autotuner.check_disk_cache = read_cached_timings
    Autotuner.do_bench = staticmethod(lambda call, quantiles: call() or [1.0] * len(quantiles))


def _call(peer: Peer, row: Row) -> None:
    try:
        if run := row.theirs(peer, row.make_inputs(0)):
            run()
    finally:
        torch.cuda.empty_cache()


def _worker(peer: Peer, rows: Sequence[Row], claims: Path, rows_done: Any) -> None:
    _compile_without_launching(claims)
    for row in rows:
        with contextlib.suppress(Exception):  # the tuning process reports it
            _call(peer, row)
        rows_done.value += 1


def _distinct(rows: Sequence[Row]) -> list[Row]:
    """One row for each set of kernels. FLA tunes on the first length that it meets."""
    kinds: dict[Row, list[Row]] = {}
    for row in rows:
        lengths = (0,) * row.packed + (min(max(row.lengths), 64),) * len(row.lengths)
        decay = "ordinary" if row.decay == "zero" or row.variant == "gdn" else row.decay
        kind = replace(row, group="", target=None, note="", lengths=lengths, decay=decay)
        kinds.setdefault(kind, []).append(row)
    return [
        min(alike, key=lambda row: abs(max(row.lengths) - _TUNING_TOKENS))
        for alike in kinds.values()
    ]


def _least_time(call: Any, quantiles: Sequence[float]) -> list[float]:
    """Triton's `do_bench`, shorter. The least time is one that no worker has interrupted."""
    from triton.testing import do_bench

    return [do_bench(call, warmup=0, rep=2, return_mode="min")] * len(quantiles)


def warm(rows: Sequence[Row], peer: Peer) -> None:
    from triton.runtime.autotuner import Autotuner

    rows = _distinct([r for r in rows if r.device != "cpu" and peer.name not in r.without_peers])
    context, start = multiprocessing.get_context("spawn"), time.monotonic()
    with tempfile.TemporaryDirectory() as claims:
        workers = {}
        for _ in range(min(len(os.sched_getaffinity(0)), _MOST_WORKERS)):
            rows_done = context.Value("i", 0)
            arguments = peer, rows, Path(claims), rows_done
            workers[context.Process(target=_worker, args=arguments, daemon=True)] = rows_done
        for worker in workers:
            worker.start()
        Autotuner.do_bench = staticmethod(_least_time)
        importlib.import_module(f"{peer.module}.ops")  # takes seconds, like the workers' start
        for index, row in enumerate(rows):
            while any(done.value <= index and w.is_alive() for w, done in workers.items()):
                time.sleep(0.05)
            try:
                _call(peer, row)
                outcome = f"{time.monotonic() - start:.0f} s"
            except Exception as error:
                outcome = f"{error!r:.160}"
            print(f"Warming {index + 1}/{len(rows)}, {row.name}: {outcome}", file=sys.stderr)
        for worker in workers:
            worker.join()
