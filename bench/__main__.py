"""Times deltarule and each installed peer, and checks every result against float64."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import itertools
import pkgutil
import re
import sys
from pathlib import Path

import torch

import bench
import deltarule
from bench import peers, report, rows_scaling
from bench.measure import OURS, Result
from bench.row import LOWEST_GATE, Row
from bench.supervisor import supervised
from bench.warm import warm


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    has_gpu = torch.cuda.is_available() and deltarule.supports("sm80")
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "cpu", "all"], default="cuda" if has_gpu else "cpu")
    add("--only", type=re.compile, metavar="REGEX", help='rows whose "group name" matches')
    add("--list", action="store_true", help="print the rows' names and stop")
    add(
        "--decay",
        nargs="+",
        choices=list(LOWEST_GATE),
        help="in place of each row's own: g is uniform in (-0.1, 0), zero, or uniform in (-20, 0)",
    )
    add("--fused", action="store_true", help="run the L2 norm and the softplus gate in the call")
    add(
        "--shared-kb",
        type=int,
        choices=[99, 163],
        help="run the portable kernels, as on a GPU with this much shared memory a block",
    )
    add("--threads", nargs="+", type=int, default=[1], help="for the CPU rows")
    add(
        "--sweep", nargs="+", choices=["gdn", "kda", "gdn2"], help="lengths and head counts instead"
    )
    add("--peers", nargs="*", metavar="NAME", help="only these peers; with no name, none")
    add("--peers-file", type=Path, help="a Python file whose PEERS lists more bench.row.Peer")
    add("--warm", action="store_true", help="first compile FLA's kernels on every core")
    add("--patience", type=float, default=600, help="seconds after which a call counts as hung")
    add("--json", type=Path, default=Path("build/bench.json"), help="where to write the results")
    add("--markdown", type=Path, help="write the results as tables into this file")
    add("--chart", type=Path, help="draw the results into this .svg or .png")
    add("--from-json", type=Path, help="print and draw an earlier run instead of measuring")
    arguments = parser.parse_args(argv)
    if arguments.device != "cpu" and not has_gpu and not arguments.list:
        parser.error("--device: no GPU here, or this build has no GPU kernels")
    return arguments


def all_rows() -> list[Row]:
    names = [m.name for m in pkgutil.iter_modules(bench.__path__) if m.name.startswith("rows_")]
    names.sort(key=lambda name: {"rows_forward": -1, "rows_scaling": 1}.get(name, 0))
    return [row for name in names for row in importlib.import_module(f"bench.{name}").ROWS]


def is_chosen(row: Row | Result, arguments: argparse.Namespace) -> bool:
    return not arguments.only or bool(arguments.only.search(f"{row.group} {row.name}"))


def choose_rows(arguments: argparse.Namespace) -> list[Row]:
    sweeps = [row for variant in arguments.sweep or () for row in rows_scaling.sweep(variant)]
    rows = [
        dataclasses.replace(
            row, decay=decay or row.decay, fused=row.fused or arguments.fused, threads=threads
        )
        for decay, row in itertools.product(arguments.decay or [None], sweeps or all_rows())
        for threads in (arguments.threads if row.device == "cpu" else [None])
        if arguments.device in (row.device, "all")
    ]
    rows = [row for row in rows if is_chosen(row, arguments)]
    if arguments.shared_kb:  # the targets are those of Hopper's kernels
        return [dataclasses.replace(r, shared_kb=arguments.shared_kb, target=None) for r in rows]
    return rows


def print_result(result: Result, earlier: list[Result]) -> None:
    if not earlier or earlier[-1].group != result.group:
        print(report.header(result.group))
    print(report.line(result), flush=True)


def run(arguments: argparse.Namespace, rows: list[Row]) -> tuple[dict[str, str], list[Result]]:
    chosen = peers.choose(arguments.peers, arguments.peers_file)
    versions = {peer.name: peers.version(peer) for peer in chosen}
    installed = [name for name, version in versions.items() if version]
    machine = report.describe_machine()
    machine |= {name: version or "missing" for name, version in versions.items()}
    print("; ".join(f"{name}: {value}" for name, value in machine.items()), flush=True)
    if arguments.warm and "FLA" in installed:
        warm(rows, peers.choose(["FLA"], None)[0])
    results: list[Result] = []
    for result in supervised(rows, installed, arguments.peers_file, arguments.patience, machine):
        print_result(result, results)
        results.append(result)
        report.save(arguments.json, machine, results)
    print(f"\nWrote {arguments.json}")
    return machine, results


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    if arguments.from_json:
        machine, results = report.load(arguments.from_json)
        results = [result for result in results if is_chosen(result, arguments)]
        if not results:
            sys.exit(f"No row of {arguments.from_json} matches")
        for index, result in enumerate(results):
            print_result(result, results[:index])
    else:
        rows = choose_rows(arguments)
        if not rows:
            sys.exit("No row matches; --list --device all prints them")
        if arguments.list:
            print("\n".join(f"{row.group} {row.name}" for row in rows))
            return 0
        machine, results = run(arguments, rows)
    if arguments.markdown:
        arguments.markdown.write_text(report.markdown(machine, results))
        print(f"Wrote {arguments.markdown}")
    if arguments.chart:
        from bench import charts

        charts.draw(arguments.chart, machine, results)
        print(f"Drew {arguments.chart}")
    return 1 if any(result.measurements[OURS].failure for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
