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
from bench import peers, report, rows_forward, timing
from bench.measure import OURS, Result, measure
from bench.row import LOWEST_GATE, Peer, Row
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
        default=["ordinary"],
        help="g is uniform in (-0.1, 0), zero, or uniform in (-20, 0)",
    )
    add("--fused", action="store_true", help="run the L2 norm and the softplus gate in the call")
    add("--threads", nargs="+", type=int, default=[1], help="for the CPU rows")
    add(
        "--sweep", nargs="+", choices=["gdn", "kda", "gdn2"], help="lengths and head counts instead"
    )
    add("--peers", nargs="*", metavar="NAME", help="only these peers; with no name, none")
    add("--peers-file", type=Path, help="a Python file whose PEERS lists more bench.row.Peer")
    add("--warm", action="store_true", help="first compile FLA's kernels on every core")
    add("--json", type=Path, default=Path("build/bench.json"), help="where to write the results")
    add("--chart", type=Path, help="draw the results into this .svg or .png")
    add("--from-json", type=Path, help="print and draw an earlier run instead of measuring")
    arguments = parser.parse_args(argv)
    if arguments.device != "cpu" and not has_gpu and not arguments.list:
        parser.error("--device: no GPU here, or this build has no GPU kernels")
    return arguments


def all_rows() -> list[Row]:
    names = [module.name for module in pkgutil.iter_modules(bench.__path__)]
    modules = [importlib.import_module(f"bench.{n}") for n in names if n.startswith("rows_")]
    return [row for module in modules for row in module.ROWS]


def choose_rows(arguments: argparse.Namespace) -> list[Row]:
    sweeps = [row for variant in arguments.sweep or () for row in rows_forward.sweep(variant)]
    rows = [
        dataclasses.replace(row, decay=decay, fused=row.fused or arguments.fused, threads=threads)
        for decay, row in itertools.product(arguments.decay, sweeps or all_rows())
        for threads in (arguments.threads if row.device == "cpu" else [None])
        if arguments.device in (row.device, "all")
    ]
    return [r for r in rows if not arguments.only or arguments.only.search(f"{r.group} {r.name}")]


def choose_peers(arguments: argparse.Namespace) -> list[Peer]:
    known = peers.PEERS + (peers.load(arguments.peers_file) if arguments.peers_file else [])
    by_name = {peer.name.lower(): peer for peer in known}
    names = by_name if arguments.peers is None else [name.lower() for name in arguments.peers]
    if unknown := set(names) - by_name.keys():
        sys.exit(f"--peers: expected some of {', '.join(by_name)}, got {', '.join(unknown)}")
    return [by_name[name] for name in names]


def print_result(result: Result, earlier: list[Result]) -> None:
    if not earlier or earlier[-1].group != result.group:
        print(report.header(result.group))
    print(report.line(result), flush=True)


def run(arguments: argparse.Namespace, rows: list[Row]) -> tuple[dict[str, str], list[Result]]:
    versions = {peer: peers.version(peer) for peer in choose_peers(arguments)}
    installed = [peer for peer, version in versions.items() if version]
    machine = report.describe_machine()
    machine |= {peer.name: version or "missing" for peer, version in versions.items()}
    if any(row.device != "cpu" for row in rows):
        if arguments.warm and any(peer.name == "FLA" for peer in installed):
            warm(rows)
        machine["copy rate"] = f"{timing.gpu_copy_rate() / 1e6:.2f} TB/s"
    print("; ".join(f"{name}: {value}" for name, value in machine.items()))
    results: list[Result] = []
    for row in rows:
        result = measure(row, installed)
        print_result(result, results)
        results.append(result)
        report.save(arguments.json, machine, results)
    print(f"\nWrote {arguments.json}")
    return machine, results


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    if arguments.from_json:
        machine, results = report.load(arguments.from_json)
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
    if arguments.chart:
        from bench import charts

        charts.draw(arguments.chart, machine, results)
        print(f"Drew {arguments.chart}")
    return 1 if any(result.measurements[OURS].failure for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
