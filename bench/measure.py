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
from deltarule import _native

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

    @property
    def is_sweep(self) -> bool:
        return " by " in self.group

    def best_peer(self) -> tuple[float, str] | None:
        times = ((m.microseconds, name) for name, m in self.measurements.items() if name != OURS)
        return min(((time, name) for time, name in times if time), default=None)


def unmeasured(row: Row) -> Result:
    return Result(row.group, row.name, "", sum(row.lengths), row.heads[1], None, row.target, {})


def _all_finite(results: Any) -> bool:
    return all(tensor.isfinite().all() for tensor in results if isinstance(tensor, torch.Tensor))


def _attempt(
    row: Row, prepare: Callable[[Inputs], Run | None], sets: list[Inputs]
) -> tuple[Measurement, list[torch.Tensor]] | None:
    """One implementation's time, and the sample of its results that is still to be checked."""
    try:
        runs = [run for inputs in sets if (run := prepare(inputs))]
        # The checked call gets inputs of its own, since earlier calls may have written to the sets.
        if not runs or not (checked := prepare(row.make_inputs(0))):
            return None
        results = checked()
        if not _all_finite(results):
            return Measurement(failure="wrong: not finite"), []
        sample = [part.detach().cpu() for part in row.sample(results)]
        del checked, results
        return Measurement(timing.time_row(row, runs), extras=row.extras(runs[0])), sample
    except Exception as error:  # one implementation's failure must not end the benchmark
        if row.device != "cpu":
            torch.cuda.synchronize()  # raises if the failure has left the GPU unusable
        return Measurement(failure=f"{type(error).__name__}: {error}".splitlines()[0][:160]), []


def _judge(
    measurement: Measurement, sample: list[torch.Tensor], expected: list[torch.Tensor], bound: float
) -> None:
    pairs = zip(sample, expected, strict=True)
    errors = torch.stack([(part.double() - right).norm() / right.norm() for part, right in pairs])
    error = float(errors.max())
    measurement.error = error if math.isfinite(error) else None
    if not error <= bound:
        measurement.microseconds, measurement.failure = None, f"wrong: error {error:.1e}"


def measure(
    row: Row, peers: Sequence[Peer], announce: Callable[[str], None] = lambda name: None
) -> Callable[[], Result]:
    """Times a row. Returns the job that checks it: the GPU need not wait for the reference.

    `announce` gets the name of each implementation before that runs.
    """
    announce(OURS)
    if row.threads:
        torch.set_num_threads(row.threads)
    if row.shared_kb:
        _native.limit_shared_bytes(1024 * row.shared_kb)
    sets = [row.make_inputs(0)]
    moved_bytes, reference = row.moved_bytes(sets[0]), row.reference(sets[0])
    result = replace(unmeasured(row), kernel=row.kernel(sets[0]))
    sets += [row.make_inputs(seed) for seed in range(1, timing.input_sets(row, moved_bytes))]
    result.floor = timing.floor(row, moved_bytes, len(sets))

    calls: dict[str, Callable[[Inputs], Run | None]] = {OURS: row.ours}
    calls |= {peer.name: functools.partial(row.theirs, peer) for peer in peers}
    samples = {}
    for name, prepare in calls.items():
        announce(name)
        if name not in row.without_peers and (attempt := _attempt(row, prepare, sets)):
            result.measurements[name], samples[name] = attempt

    def check() -> Result:
        expected = reference()
        for name, sample in samples.items():
            if sample:
                bound = row.bound if name == OURS else _PEER_BOUND
                _judge(result.measurements[name], sample, expected, bound)
        return result

    return check
