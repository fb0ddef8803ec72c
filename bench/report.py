"""The printed table, and the JSON file that holds a whole run."""

from __future__ import annotations

import dataclasses
import json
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
    error = "-" if ours.error is None else f"{ours.error:.1e}"
    return (
        f"{result.name:<46}{_figure(ours.microseconds):>8}{_figure(result.target):>8}"
        f"{_figure(result.floor):>8}{_ratio(ours.microseconds, result.floor):>8}{error:>9}  "
        + "; ".join(notes)
    )


def save(path: Path, machine: dict[str, str], results: Sequence[Result]) -> None:
    rows = [dataclasses.asdict(result) for result in results]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "rows": rows}, indent=1) + "\n")


def load(path: Path) -> tuple[dict[str, str], list[Result]]:
    run = json.loads(path.read_text())
    return run["machine"], [Result.from_json(row) for row in run["rows"]]
