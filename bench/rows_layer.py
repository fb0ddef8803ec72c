"""The whole layer, as an engine calls it: from one projection, on slots of a [V, K] pool."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from bench.row import Inputs, Peer, Row, Run, run_reference, widened
from bench.rows_forward import KIMI, QWEN, SIX_RAGGED
from bench.rows_serving import CheckpointRow, DeferredRow, LogRow, ServingRow, SnapshotRow

WIDTH = 4
_LAYER_KEYWORDS = ("conv_weight", "conv_state", "norm_gate", "norm_weight", "norm_activation")


@dataclass(frozen=True)
class LayerRow(ServingRow):
    layout: str = "vk"
    fused: bool = True

    @property
    def packed(self) -> bool:
        return super().packed or (len(self.lengths) > 1 and self.lengths[0] > 8)

    @property
    def name(self) -> str:
        return super().name.replace(" [V,K] fused", "")

    def history_columns(self) -> int:
        return WIDTH - 1

    def make_inputs(self, seed: int) -> Inputs:
        inputs = super().make_inputs(seed)
        generator = torch.Generator(self.device).manual_seed(seed + 1000)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=self.device).to(self.dtype)

        projection = self._projection(inputs)
        channels = projection.shape[-1]
        inputs |= self._split(projection)
        inputs["g"], inputs["beta"] = inputs["g"].to(self.dtype), inputs["beta"].logit(1e-4)
        return inputs | {
            "beta": inputs["beta"].to(self.dtype),
            "beta_activation": "sigmoid",
            "conv_weight": normal(channels, WIDTH) / 2,
            "conv_state": normal(len(self.lengths), self.history_columns(), channels).mT,
            "norm_gate": normal(*inputs["v"].shape),
            "norm_weight": 1 + normal(self.dims[1]) / 8,
            "norm_activation": "silu" if self.variant == "gdn" else "sigmoid",
        }

    def keywords(self, inputs: Inputs) -> Inputs:
        slots = self._indices(range(len(self.lengths)))
        return {"final_state": inputs["initial_state"], "read_slots": slots}

    def theirs(self, peer: Peer, inputs: Inputs) -> Run | None:
        return self._fla(inputs) if peer.name == "FLA" and type(self) is LayerRow else None

    def moved_bytes(self, inputs: Inputs) -> int:
        further: int = inputs["norm_gate"].nbytes + 2 * inputs["conv_state"].nbytes
        return super().moved_bytes(inputs) + further

    def reference(self, inputs: Inputs) -> Callable[[], list[torch.Tensor]]:
        projection, weight = self._projection(inputs).double(), inputs["conv_weight"].double()
        for index in self._checked_sequences:
            rows = self._sequence(projection, index)[0]
            line = torch.cat([inputs["conv_state"][index, :, : WIDTH - 1].double().T, rows])
            taps = (line[tap : tap + len(rows)] * weight[:, tap] for tap in range(WIDTH))
            rows[:] = functional.silu(sum(taps, torch.zeros_like(rows)))
        bare = {name: x for name, x in inputs.items() if name not in _LAYER_KEYWORDS}
        bare |= self._split(projection)
        calls = [self._excerpt(bare, n, [0, -1], [0, -1]) for n in self._checked_sequences]
        activation = functional.silu if inputs["norm_activation"] == "silu" else torch.sigmoid
        gates = [
            activation(self._sequence(inputs["norm_gate"], n)[:, :, [0, -1]].double())
            .mul(inputs["norm_weight"])
            .cpu()
            for n in self._checked_sequences
        ]

        def run() -> list[torch.Tensor]:
            parts = []
            for call, gate in zip(calls, gates, strict=True):
                out, state = run_reference(widened(call))
                parts += [functional.rms_norm(out, out.shape[-1:], eps=1e-6) * gate, state]
            return parts

        return run

    def _projection(self, inputs: Inputs) -> torch.Tensor:
        return torch.cat([inputs[name].flatten(2) for name in "qkv"], dim=-1)

    def _split(self, projection: torch.Tensor) -> Inputs:
        heads, dims = (self.heads[0], *self.heads), (self.dims[0], *self.dims)
        shapes = list(zip(heads, dims, strict=True))
        parts = projection.split([count * size for count, size in shapes], dim=-1)
        return {
            name: part.unflatten(-1, shape)
            for name, part, shape in zip("qkv", parts, shapes, strict=True)
        }

    def _fla(self, inputs: Inputs) -> Run:
        """Its convolution, recurrence and norm, with every activation that they can fuse."""
        convolution = importlib.import_module("fla.modules.causal_conv1d.ops")
        norm = importlib.import_module("fla.modules.norm.fused_norm_gate").rms_norm_gated
        decodes = max(self.lengths) == 1
        operator = {"gdn": "gated_delta_rule", "kda": "kda"}[self.variant]
        module = importlib.import_module(f"fla.ops.{operator}")
        recurrence = getattr(module, f"{'fused_recurrent' if decodes else 'chunk'}_{operator}")
        history = functional.pad(inputs["conv_state"], (1, 0)).contiguous()
        filters = {"weight": inputs["conv_weight"], "activation": "silu"}
        packing = {"cu_seqlens": inputs.get("cu_seqlens")}
        options = {name: inputs[name] for name in ("g", "beta", "initial_state")} | packing
        options |= {"A_log": inputs["a_log"], "dt_bias": inputs["dt_bias"].flatten()}
        options |= dict.fromkeys(("output_final_state", "state_v_first"), True)
        options |= {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")}
        projection = self._projection(inputs)
        # It copies slices of one tensor, so a prefill convolves each of the three apart.
        sizes = [inputs[name].shape[2:].numel() for name in "qkv"]
        parts = [
            (x.contiguous(), weight, earlier.contiguous())
            for x, weight, earlier in zip(
                projection.split(sizes, -1),
                inputs["conv_weight"].split(sizes),
                history.split(sizes, 1),
                strict=True,
            )
        ]

        def convolved() -> Inputs:
            if decodes:
                return self._split(
                    convolution.causal_conv1d_update(projection, history, **filters)[0]
                )
            return {
                name: convolution.causal_conv1d(
                    x, weight, None, None, earlier, True, "silu", **packing
                )[0].view(inputs[name].shape)
                for name, (x, weight, earlier) in zip("qkv", parts, strict=True)
            }

        def run() -> tuple[Any, Any]:
            out, state = recurrence(**convolved(), **options)
            gate, weight = inputs["norm_gate"], inputs["norm_weight"]
            return norm(out, gate, weight, None, inputs["norm_activation"]), state

        return run


@dataclass(frozen=True)
class CheckpointLayerRow(LayerRow, CheckpointRow):
    note: str = "7 checkpoints"

    def keywords(self, inputs: Inputs) -> Inputs:
        keywords = CheckpointRow.keywords(self, inputs)
        history = inputs["conv_state"]
        shape = (len(keywords["checkpoints"]), *history.mT.shape[1:])
        return keywords | {"conv_checkpoints": history.new_empty(shape).mT}


@dataclass(frozen=True)
class SnapshotLayerRow(LayerRow, SnapshotRow):
    note: str = "a state per token"

    def keywords(self, inputs: Inputs) -> Inputs:
        history = inputs["conv_state"]
        shape = (len(history), self.lengths[0], *history.mT.shape[1:])
        histories = {"conv_token_states": history.new_empty(shape).mT}
        return SnapshotRow.keywords(self, inputs) | histories


@dataclass(frozen=True)
class LogLayerRow(LayerRow, LogRow):
    note: str = "verify from a log"

    def history_columns(self) -> int:
        return WIDTH - 2 + self.lengths[0]

    def keywords(self, inputs: Inputs) -> Inputs:
        return LogRow.keywords(self, inputs)


@dataclass(frozen=True)
class DeferredLayerRow(LayerRow, DeferredRow):
    note: str = "state written every 8th token"

    def keywords(self, inputs: Inputs) -> Inputs:
        return DeferredRow.keywords(self, inputs)


def _plain() -> list[Row]:
    targets: dict[tuple[str, tuple[int, int]], dict[tuple[int, ...], float]] = {
        ("gdn", QWEN): {
            (8192,): 235,
            (2048,): 75,
            (1024,) * 8: 205,
            SIX_RAGGED: 220,
            (1,) * 64 + (2048,): 165,
            (1,): 4.5,
            (1,) * 16: 28.5,
            (1,) * 64: 100,
        },
        ("gdn", (16, 48)): {(8192,): 290, (1,) * 64: 146},
        ("gdn", (4, 16)): {(8192,): 180, (1,) * 16: 16},
        ("kda", KIMI): {(8192,): 540, (1024,) * 8: 410, (1,): 5.2, (1,) * 64: 101},
    }
    return [
        LayerRow("layer", variant, heads, lengths, target)
        for (variant, heads), shapes in targets.items()
        for lengths, target in shapes.items()
    ]


ROWS = [
    *_plain(),
    CheckpointLayerRow("layer", "gdn", QWEN, (8192,), 1.1 * 235),
    *(
        kind("layer", "gdn", QWEN, (4,) * count)
        for kind, count in itertools.product((SnapshotLayerRow, LogLayerRow), (1, 64))
    ),
    DeferredLayerRow("layer", "gdn", QWEN, (1,) * 64, 68),
]
