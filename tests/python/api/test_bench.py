"""The benchmark runs, checks what it times, and takes peers from a file."""

import json
from dataclasses import replace

import pytest
import torch

from bench import peers, timing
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


def test_a_packed_batch_is_the_twin_of_an_unpacked_one():
    row = Row("test", "gdn", (2, 4), (70,) * 3, device="cpu")
    twin = replace(row, always_packed=True)
    inputs = twin.make_inputs(0)
    assert inputs["cu_seqlens"].tolist() == [0, 70, 140, 210]
    assert twin.name == row.name.replace("3x70", "3x70 packed")
    expected = row.sample(row.ours(row.make_inputs(0))())
    torch.testing.assert_close(twin.sample(twin.ours(inputs)()), expected)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("decay", ["ordinary", "zero"])
def test_peers_with_a_bounded_gate_get_the_rows_decay(decay, fused):
    row = Row("test", "kda", (2, 2), (70,), device="cpu", decay=decay, fused=fused)
    raw = peers.bounded_raw_gate(row, row.make_inputs(0))
    expected = replace(row, fused=False).make_inputs(0)["g"]
    torch.testing.assert_close(-5 * raw.sigmoid(), expected, rtol=1e-5, atol=1e-10)


def test_a_run_with_peers_from_a_file_survives_their_failures(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    file, results, chart, tables = (
        tmp_path / name for name in ("peers.py", "run.json", "chart.svg", "tables.md")
    )
    file.write_text(PEERS_FILE)
    arguments = ["--device", "cpu", "--only", "^cpu KDA .* 1x1 ", "--peers-file", str(file)]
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
@pytest.mark.parametrize(
    "options", [{"decay": "zero"}, {"decay": "strong", "fused": True}, {"dims": (128, 64)}]
)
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
