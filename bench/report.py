"""The printed table, its Markdown form, and the JSON file that holds a whole run."""

from __future__ import annotations

import dataclasses
import json
import math
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch

import deltarule
from bench.measure import OURS, Measurement, Result


def describe_machine() -> dict[str, str]:
    cpu_info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpu_info.read_text() if cpu_info.exists() else "")
    machine = {"cpu": model[1] if model else platform.machine()}
    if torch.cuda.is_available():
        machine["gpu"] = torch.cuda.get_device_name()
    return machine | {"deltarule": deltarule.__version__, "torch": torch.__version__}


def _figure(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:.0f}"


def _ratio(numerator: float | None, denominator: float | None) -> str:
    return f"{numerator / denominator:.2f}x" if numerator and denominator else "-"


def _error(measurement: Measurement) -> str:
    return "-" if measurement.error is None else f"{measurement.error:.1e}"


def _extras(measurement: Measurement) -> str:
    return "".join(f", {name} {value:.0f}" for name, value in measurement.extras.items())


def header(group: str) -> str:
    return (
        f"\n{group + ' (microseconds)':<46}{'ours':>8}{'target':>8}{'floor':>8}{'/floor':>8}"
        f"{'error':>9}  kernel; peers: time (over ours, error)"
    )


def line(result: Result) -> str:
    ours = result.measurements[OURS]
    notes = [result.kernel + _extras(ours) + (f" {ours.failure}" if ours.failure else "")]
    for name, peer in result.measurements.items():
        if name != OURS and peer.failure:
            notes.append(f"{name} {peer.failure}")
        elif name != OURS:
            ratio = _ratio(peer.microseconds, ours.microseconds)
            notes.append(
                f"{name} {_figure(peer.microseconds)} ({ratio}, {peer.error:.1e}{_extras(peer)})"
            )
    error = _error(ours)
    return (
        f"{result.name:<46}{_figure(ours.microseconds):>8}{_figure(result.target):>8}"
        f"{_figure(result.floor):>8}{_ratio(ours.microseconds, result.floor):>8}{error:>9}  "
        + "; ".join(notes)
    )


def _cell(measurement: Measurement | None) -> str:
    if measurement is None:
        return ""
    if measurement.failure:
        return "wrong" if measurement.failure.startswith("wrong") else "failed"
    return _figure(measurement.microseconds) + _extras(measurement)


def _table(results: Sequence[Result]) -> str:
    names = dict.fromkeys(name for result in results for name in result.measurements)
    columns = {name: [_cell(r.measurements.get(name)) for r in results] for name in names}
    columns |= {"Target": [], "Floor": [], "Best peer / ours": [], "Our error": []}
    for result in results:
        ours, best_peer = result.measurements[OURS], result.best_peer()
        missed = result.target and (ours.microseconds or math.inf) > result.target
        columns["Target"].append(_figure(result.target) + (" (missed)" if missed else ""))
        columns["Floor"].append(_figure(result.floor))
        columns["Best peer / ours"].append(
            _ratio(best_peer[0] if best_peer else None, ours.microseconds)
        )
        columns["Our error"].append(_error(ours))
    shown = {"Call": [result.name for result in results]}
    shown |= {title: cells for title, cells in columns.items() if set(cells) != {"-"}}
    rule = ["---"] + ["--:"] * (len(shown) - 1)
    lines = [shown, rule, *zip(*shown.values(), strict=True)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def markdown(machine: dict[str, str], results: Sequence[Result]) -> str:
    """A table for each group but the sweeps, in microseconds, and then what failed."""
    groups = dict.fromkeys(result.group for result in results if not result.is_sweep)
    failures = dict.fromkeys(
        f"- {name}, {result.name}: {measurement.failure}\n"
        for result in results
        for name, measurement in result.measurements.items()
        if measurement.failure
    )
    parts = ["; ".join(f"{name}: {value}" for name, value in machine.items()) + "\n"]
    for group in groups:
        table = _table([result for result in results if result.group == group])
        parts.append(f"## {group.capitalize()}\n\n{table}")
    if failures:
        parts.append("## Failures\n\n" + "".join(failures))
    return "\n".join(parts)


def save(path: Path, machine: dict[str, str], results: Sequence[Result]) -> None:
    rows = [dataclasses.asdict(result) for result in results]
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")  # an interrupted run leaves a whole file
    partial.write_text(json.dumps({"machine": machine, "rows": rows}) + "\n")
    partial.replace(path)


def load(path: Path) -> tuple[dict[str, str], list[Result]]:
    run = json.loads(path.read_text())
    return run["machine"], [Result.from_json(row) for row in run["rows"]]
