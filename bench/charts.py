"""Draws a run: the README's bars, or the sweep's curves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from bench.measure import OURS, Result

_COLOURS = {
    OURS: "#1f6feb",
    "FLA": "#d9822b",
    "FlashInfer": "#2da44e",
    "FlashQLA": "#a371f7",
    "FlashKDA": "#cf222e",
    "cuDNN": "#8b949e",
    "floor": "#24292f",
}
_OTHER_COLOURS = ("#1b7c83", "#9a6700", "#bf3989")


def _colours(results: Sequence[Result]) -> dict[str, str]:
    """Of each implementation that has a time."""
    timed = (name for r in results for name, m in r.measurements.items() if m.microseconds)
    return {
        name: _COLOURS.get(name, _OTHER_COLOURS[index % len(_OTHER_COLOURS)])
        for index, name in enumerate(dict.fromkeys(timed))
    }


def _time(result: Result, name: str) -> float | None:
    return result.measurements[name].microseconds if name in result.measurements else None


def _contenders(result: Result) -> Result:
    """Ours, FLA, and the fastest of the other peers."""
    times = {name: time for name in result.measurements if (time := _time(result, name))}
    others = sorted(times.keys() - {OURS, "FLA"}, key=times.__getitem__)
    kept = {name: result.measurements[name] for name in times if name not in others[1:]}
    return replace(result, measurements=kept)


def _bars(results: Sequence[Result], machine: dict[str, str]) -> Figure:
    """Each contender's speed as a share of the row's fastest, labelled with its time."""
    compared = [result for result in results if result.best_peer() and _time(result, OURS)]
    groups = ([r for r in compared if r.group == group] for group in ("layer", "prefill"))
    shown = next(filter(None, groups), compared or results)
    shown = [_contenders(result) for result in shown]
    colours = _colours(shown)
    bars = sum(bool(_time(result, name)) for result in shown for name in colours)
    figure = Figure(figsize=(8, 1.1 + 0.115 * (bars + len(shown))), layout="constrained")
    axes = figure.subplots()
    position, centres = 0.0, []
    for result in shown:
        times = {name: time for name in colours if (time := _time(result, name))}
        centres.append(position + (len(times) - 1) / 2)
        for name, time in times.items():
            bar = axes.barh(
                position, min(times.values()) / time, 0.9, color=colours[name], label=name
            )
            axes.bar_label(bar, [f"{time:,.{1 if time < 100 else 0}f} µs"], padding=3, fontsize=7)
            position += 1
        position += 0.8
    axes.set_yticks(centres, [result.name for result in shown], fontsize=8)
    axes.set(xlim=(0, 1.12), ylim=(position - 1, -1), xticks=[])
    axes.set_xlabel(
        "relative speed (longer is faster); besides FLA, only the fastest peer", fontsize=8
    )
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=6, frameon=False)
    device = machine["cpu"] if all(r.group == "cpu" for r in shown) else machine.get("gpu", "")
    axes.set_title(f"{device}\nq/k / value heads, sequences x tokens", fontsize=10)
    return figure


def _curve(axes: Any, results: Sequence[Result]) -> None:
    by_length = len({result.tokens for result in results}) > 1
    sizes = [result.tokens if by_length else result.heads for result in results]
    for name, colour in _colours(results).items():
        axes.loglog(sizes, [_time(r, name) for r in results], ".-", color=colour, label=name)
    axes.loglog(sizes, [r.floor for r in results], ":", color=_COLOURS["floor"], label="floor")
    fixed = f"{results[0].heads} heads" if by_length else f"{results[0].tokens} tokens"
    axes.set(title=f"{results[0].name.split()[0]}, {fixed}", ylabel="µs")
    axes.set_xlabel("tokens" if by_length else "heads")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)


def _curves(results: Sequence[Result], machine: dict[str, str]) -> Figure:
    groups = list(dict.fromkeys(result.group for result in results))
    rows = -(-len(groups) // 2)
    figure = Figure(figsize=(9, 0.4 + 3.2 * rows), layout="constrained")
    for index, group in enumerate(groups):
        _curve(figure.add_subplot(rows, 2, index + 1), [r for r in results if r.group == group])
    figure.suptitle(machine.get("gpu", ""))
    return figure


def draw(path: Path, machine: dict[str, str], results: Sequence[Result]) -> None:
    is_sweep = all(result.is_sweep for result in results)
    figure = (_curves if is_sweep else _bars)(results, machine)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=130)
