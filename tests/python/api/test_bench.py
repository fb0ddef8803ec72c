"""The benchmark runs, checks what it times, and takes peers from a file."""

import json

import pytest
import torch

from bench import timing
from bench.__main__ import all_rows, main
from bench.measure import OURS, measure
from bench.row import Row
from bench.rows_backward import BackwardRow
from bench.rows_product import ProductBackwardRow, ProductRow
from bench.rows_trained_layer import TrainedLayerRow

PEERS_FILE = """
import os
import deltarule
from bench import timing
from bench.row import Peer

timing._CPU_BUDGET_US = 0

def scaled(factor):
    def prepare(row, inputs):
        changed = inputs | {"v": inputs["v"] * factor, "output_final_state": True}
        return lambda: deltarule.gated_delta_rule(**changed)
    return prepare

PEERS = [
    Peer("right", scaled(1)),
    Peer("wrong", scaled(2)),
    Peer("absent", scaled(1), "no_module"),
    Peer("raises", lambda row, inputs: lambda: 1 / 0),
    Peer("crashes", lambda row, inputs: lambda: os._exit(3)),
]
"""


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(timing, "_CPU_BUDGET_US", 0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_row_names_are_unique():
    names = [(row.group, row.name) for row in all_rows()]
    assert len(set(names)) == len(names)


def test_a_run_with_peers_from_a_file_survives_their_failures(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    peers, results, chart, tables = (
        tmp_path / name for name in ("peers.py", "run.json", "chart.svg", "tables.md")
    )
    peers.write_text(PEERS_FILE)
    arguments = ["--device", "cpu", "--only", "^cpu KDA .* 1x1 ", "--peers-file", str(peers)]
    assert main([*arguments, "--json", str(results)]) == 0
    assert "absent: missing" in capsys.readouterr().out
    (row,) = json.loads(results.read_text())["rows"]
    cells = row["measurements"]
    assert {name for name, cell in cells.items() if cell["microseconds"]} == {OURS, "right"}
    assert cells["wrong"]["failure"].startswith("wrong: error")
    assert cells["raises"]["failure"].startswith("ZeroDivisionError")
    assert cells["crashes"]["failure"] == "crashed with exit code 3"

    assert (
        main(["--from-json", str(results), "--chart", str(chart), "--markdown", str(tables)]) == 0
    )
    assert "KDA 16/32" in chart.read_text()
    assert "| wrong | failed | failed |" in tables.read_text()


@pytest.mark.parametrize("variant", ["gdn", "kda", "gdn2"])
@pytest.mark.parametrize("options", [{"decay": "zero"}, {"decay": "strong", "fused": True}])
def test_every_kind_of_input_passes_its_check(options, variant, device):
    kind = "eager" if device == "cpu" else "graph"
    row = Row("test", variant, (2, 4), (40, 1, 70), device=device, timing=kind, **options)
    ours = measure(row, [])().measurements[OURS]
    assert ours.microseconds and ours.error <= row.bound


@pytest.mark.parametrize("variant", ["gdn", "gdn2"])
def test_backward_rows_pass_their_check(variant, device):
    options = {"device": device, "timing": "eager", "threads": 1 if device == "cpu" else None}
    row = BackwardRow("test", variant, (2, 4), (70, 70), **options)
    ours = measure(row, [])().measurements[OURS]
    assert ours.microseconds and ours.error <= row.bound


@pytest.mark.parametrize("variant, lengths", [("gdn", (150, 150)), ("kda", (9, 300))])
def test_trained_layer_rows_pass_their_check(variant, lengths, device):
    options = {"device": device, "timing": "eager", "threads": 1 if device == "cpu" else None}
    row = TrainedLayerRow("test", variant, (2, 4), lengths, **options)
    ours = measure(row, [])().measurements[OURS]
    assert ours.microseconds and ours.error <= row.bound


@pytest.mark.parametrize("kind", [ProductRow, ProductBackwardRow])
@pytest.mark.parametrize("lengths, fused", [((40, 1, 30), False), ((20, 20), True), ((1,), False)])
def test_product_rows_pass_their_check(lengths, fused, kind, device):
    options = {"device": device, "timing": "eager", "threads": 1 if device == "cpu" else None}
    row = kind("test", "gdn", (2, 2), lengths, fused=fused, steps=3, **options)
    ours = measure(row, [])().measurements[OURS]
    assert ours.microseconds and ours.error <= row.bound
