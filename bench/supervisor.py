"""Measures in a child process, so that a crash, a hang or a GPU fault costs only its own cell."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench import peers, timing
from bench.measure import OURS, Measurement, Result, measure, unmeasured
from bench.row import Row

# The calls that ended a child, as (row's index, implementation's name), each with what happened.
Crashes = dict[tuple[int, str], str]
_MOST_CRASHES = 2  # then a peer is left out


def _measure_rows(
    rows: dict[int, Row], names: list[str], file: Path | None, crashes: Crashes, pipe: Connection
) -> None:
    """The child. Sends "running" (index, name), "result" (index, Result) and "machine"."""
    lock, chosen = threading.Lock(), peers.choose(names, file)

    def send(kind: str, content: object) -> None:
        with lock:
            pipe.send((kind, content))

    def check_and_send(index: int, check: Any) -> None:
        send("result", (index, check()))

    if any(row.device != "cpu" for row in rows.values()):
        send("machine", {"copy rate": f"{timing.gpu_copy_rate() / 1e6:.2f} TB/s"})
    checks: list[Future[None]] = []
    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 3, 1)) as checkers:
        for index, row in rows.items():
            if row.timing != "graph":  # the checks would disturb these
                wait(checks)

            def announce(name: str, index: int = index) -> None:
                send("running", (index, name))

            healthy = [peer for peer in chosen if (index, peer.name) not in crashes]
            checks.append(checkers.submit(check_and_send, index, measure(row, healthy, announce)))
    for check in checks:
        check.result()


def _messages(arguments: tuple[Any, ...], patience: float) -> Iterator[tuple[str, Any]]:
    """Those of one child, and last ("ended", why)."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_measure_rows, args=(*arguments, sender))
    child.start()
    sender.close()
    try:
        while receiver.poll(patience):
            yield receiver.recv()
        yield "ended", f"no answer in {patience:g} s"
    except EOFError:
        child.join()
        yield "ended", f"crashed with exit code {child.exitcode}"
    finally:
        child.kill()
        child.join()


def supervised(
    rows: Sequence[Row],
    names: list[str],
    file: Path | None,
    patience: float,
    machine: dict[str, str],
) -> Iterator[Result]:
    """Each row's result in order, with the peers `names`. Adds what it learns to `machine`."""
    results: dict[int, Result] = {}
    crashes: Crashes = {}
    reported = 0
    while remaining := {index: row for index, row in enumerate(rows) if index not in results}:
        names = [n for n in names if sum(n == name for _, name in crashes) < _MOST_CRASHES]
        running = None
        for kind, content in _messages((remaining, names, file, crashes), patience):
            if kind == "machine":
                machine |= content
            elif kind == "running":
                running = content
            elif kind == "result":
                results[content[0]] = content[1]
            elif running is None:
                raise SystemExit(f"The benchmark could not start: {content}")
            elif len(results) < len(rows):
                if running[0] in results:  # every call returned, so a check failed
                    running = min(remaining.keys() - results.keys()), OURS
                crashes[running] = content
                if running[1] == OURS:
                    results[running[0]] = unmeasured(rows[running[0]])
            while reported in results:
                for (index, name), why in crashes.items():
                    if index == reported:
                        results[index].measurements[name] = Measurement(failure=why)
                yield results[reported]
                reported += 1
