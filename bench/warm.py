"""Compiles and tunes FLA's Triton kernels ahead of timing, on every core.

Left alone, Triton compiles each autotuning candidate in turn, which takes minutes a variant. Here
every worker walks all the rows without launching anything, and compiles the candidates that no
other has claimed. One process then tunes on an idle GPU. Both steps fill TRITON_CACHE_DIR, whose
`*.autotune.json` files alone spare a later run all but the winners' compilation.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from bench.peers import PEERS
from bench.row import Row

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


def _call_fla(rows: Sequence[Row], *, quiet: bool) -> None:
    fla = next(peer for peer in PEERS if peer.name == "FLA")
    for row in rows:
        try:
            if run := row.theirs(fla, row.make_inputs(0)):
                run()
        except Exception as error:
            if not quiet:
                print(f"FLA on {row.name}: {error!r:.160}", file=sys.stderr)
        torch.cuda.empty_cache()


def _worker(rows: Sequence[Row], claims: Path) -> None:
    _compile_without_launching(claims)
    _call_fla(rows, quiet=True)


def warm(rows: Sequence[Row]) -> None:
    from triton.runtime.autotuner import Autotuner
    from triton.testing import do_bench

    # FLA's tuning keys leave out the length, so a typical one goes first and decides.
    rows = [row for row in rows if row.device != "cpu"]
    rows.sort(key=lambda row: abs(max(row.lengths) - _TUNING_TOKENS))
    context, start = multiprocessing.get_context("spawn"), time.monotonic()
    with tempfile.TemporaryDirectory() as claims:
        count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        workers = [context.Process(target=_worker, args=(rows, Path(claims))) for _ in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            while worker.is_alive():
                worker.join(10)
                kernels, seconds = len(list(Path(claims).iterdir())), time.monotonic() - start
                print(
                    f"\rCompiling FLA: {kernels} kernels, {seconds:.0f} s", end="", file=sys.stderr
                )
    Autotuner.do_bench = staticmethod(functools.partial(do_bench, warmup=1, rep=5))
    _call_fla(rows, quiet=False)
    print(f"; tuned after {time.monotonic() - start:.0f} s", file=sys.stderr)
