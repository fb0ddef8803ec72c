"""Checks and times one row, for us and for each peer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from bench import timing
from bench.row import Inputs, Peer, Row, Run

OURS = "deltarule"
_PEER_BOUND = 5e-2  # peers promise less than we do: past this, a result is not just rounding


@dataclass
class Measurement:
    microseconds: float | None = None  # None if the call failed or its result is wrong
    error: float | None = None
    failure: str | None = None
    extras: dict[str, float] = field(default_factory=dict)


@dataclass
class Result:
    group: str
    name: str
    kernel: str
    tokens: int
    heads: int
    floor: float | None
    target: float | None
    measurements: dict[str, Measurement]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Result:
        measurements = {name: Measurement(**m) for name, m in fields["measurements"].items()}
        return replace(cls(**fields), measurements=measurements)

    def best_peer(self) -> tuple[float, str] | None:
        times = ((m.microseconds, name) for name, m in self.measurements.items() if name != OURS)
        return min(((time, name) for time, name in times if time), default=None)


def _measure(
    row: Row,
    prepare: Callable[[Inputs], Run | None],
    sets: list[Inputs],
    error_of: Callable[[Any], float],
    bound: float,
) -> Measurement | None:
    # The checked call gets inputs of its own, since earlier calls may have written to the sets.
    checked = prepare(row.make_inputs(0))
    if checked is None:
        return None
    error = error_of(checked())
    del checked
    if not error <= bound:
        finite = math.isfinite(error)
        failure = f"wrong: error {error:.1e}" if finite else "wrong: not finite"
        return Measurement(error=error if finite else None, failure=failure)
    runs = [run for inputs in sets if (run := prepare(inputs))]
    return Measurement(timing.time_row(row, runs), error, extras=row.extras(runs[0]))


def measure(row: Row, peers: Sequence[Peer]) -> Result:
    if row.threads:
        torch.set_num_threads(row.threads)
    sets = [row.make_inputs(0)]
    kernel, moved_bytes, error_of = (
        row.kernel(sets[0]),
        row.moved_bytes(sets[0]),
        row.checker(sets[0]),
    )
    sets += [row.make_inputs(seed) for seed in range(1, timing.input_sets(row, moved_bytes))]
    floor = timing.floor(row, moved_bytes, len(sets))
    measurements = {OURS: _measure(row, row.ours, sets, error_of, row.bound) or Measurement()}
    for peer in peers:
        try:
            prepare = functools.partial(row.theirs, peer)
            if row.theirs(peer, sets[0]) and (
                result := _measure(row, prepare, sets, error_of, _PEER_BOUND)
            ):
                measurements[peer.name] = result
        except Exception as error:  # a peer that cannot run a row must not end the benchmark
            reason = f"{type(error).__name__}: {error}".splitlines()[0][:160]
            measurements[peer.name] = Measurement(failure=reason)
    if row.device != "cpu":
        torch.cuda.empty_cache()
    return Result(
        row.group, row.name, kernel, sum(row.lengths), row.heads[1], floor, row.target, measurements
    )
