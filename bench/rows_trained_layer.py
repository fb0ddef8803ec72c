"""The whole layer, forward plus backward through autograd, with a gradient for every weight."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

import deltarule
from bench.row import Inputs, Peer, Row, Run, run_reference, widened
from bench.rows_forward import KIMI, QWEN, SIX_RAGGED
from bench.rows_layer import WIDTH

_ROWS = ("q", "k", "v", "g", "beta", "norm_gate")
_LEAVES = (*_ROWS, "conv_weight", "norm_weight", "a_log", "dt_bias")


def _gradients(forward: Callable[[], torch.Tensor], leaves: Any, inputs: Inputs) -> Run:
    return lambda: torch.autograd.grad(forward(), leaves, inputs["out_gradient"])


@dataclass(frozen=True)
class TrainedLayerRow(Row):
    """As in training, there is no state at either end, and q, k and v are one projection."""

    fused: bool = True

    @property
    def name(self) -> str:
        return super().name.replace(" fused", "")

    @property
    def bound(self) -> float:
        return 2 * super().bound

    def make_inputs(self, seed: int) -> Inputs:
        inputs = super().make_inputs(seed)
        del inputs["initial_state"], inputs["state_layout"]
        generator = torch.Generator(self.device).manual_seed(seed + 1000)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=self.device).to(self.dtype)

        projection = torch.cat([inputs[name].flatten(2) for name in "qkv"], dim=-1)
        for name, part in zip("qkv", projection.split(self._channels, -1), strict=True):
            inputs[name] = part.view(inputs[name].shape)
        return inputs | {
            "g": inputs["g"].to(self.dtype),
            "beta": inputs["beta"].logit(1e-4).to(self.dtype),
            "beta_activation": "sigmoid",
            "conv_weight": normal(projection.shape[-1], WIDTH) / 2,
            "norm_gate": normal(*inputs["v"].shape),
            "norm_weight": 1 + normal(self.dims[1]) / 8,
            "norm_activation": "silu" if self.variant == "gdn" else "sigmoid",
            "out_gradient": normal(*inputs["v"].shape),
        }

    def ours(self, inputs: Inputs) -> Run:
        leaves = {name: inputs[name].detach().requires_grad_() for name in _LEAVES}
        call = self._call(inputs) | leaves
        return _gradients(lambda: deltarule.gated_delta_rule(**call)[0], [*leaves.values()], inputs)

    def theirs(self, peer: Peer, inputs: Inputs) -> Run | None:
        """FLA's chain, as its layers call it: q, k and v are apart, and so are their filters."""
        if peer.name != "FLA":
            return None
        convolve = importlib.import_module("fla.modules.causal_conv1d.ops").causal_conv1d
        norm = importlib.import_module("fla.modules.norm.fused_norm_gate").rms_norm_gated
        operator = {"gdn": "gated_delta_rule", "kda": "kda"}[self.variant]
        recurrence = getattr(importlib.import_module(f"fla.ops.{operator}"), f"chunk_{operator}")
        own = {name: inputs[name] for name in _LEAVES if name != "conv_weight"}
        own |= zip("QKV", inputs["conv_weight"].split(self._channels), strict=True)
        own = {name: x.detach().contiguous().requires_grad_() for name, x in own.items()}
        packing = {"cu_seqlens": inputs.get("cu_seqlens")}
        options = {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")}

        def convolved(name: str) -> Any:
            flat = convolve(own[name].flatten(2), own[name.upper()], activation="silu", **packing)
            return flat[0].view(own[name].shape)

        def forward() -> Any:
            gates = {"g": own["g"], "beta": own["beta"], "A_log": own["a_log"]}
            gates["dt_bias"] = own["dt_bias"].flatten()
            out, _ = recurrence(*map(convolved, "qkv"), **gates, **options, **packing)
            return norm(out, own["norm_gate"], own["norm_weight"], None, inputs["norm_activation"])

        return _gradients(forward, [*own.values()], inputs)

    def kernel(self, inputs: Inputs) -> str:
        call = self._call(inputs)
        return deltarule.plan(**{n: x for n, x in call.items() if not _is_of_layer(n)}).kernel

    def moved_bytes(self, inputs: Inputs) -> int:
        """The inputs are read twice and their gradients written; the output and its own, once."""
        return int(3 * sum(inputs[name].nbytes for name in _ROWS) + 2 * inputs["v"].nbytes)

    def extras(self, run: Run) -> dict[str, float]:
        if self.device == "cpu":
            return {}
        torch.cuda.reset_peak_memory_stats()
        gradients = run()
        beyond = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        del gradients
        return {"MB beyond inputs and gradients": beyond / 1e6}

    def sample(self, results: Any) -> list[torch.Tensor]:
        """The rows' gradients of the last sequence's last q/k head and of its value heads."""
        return [self._part(name, x) for name, x in zip(_ROWS, results, strict=False)]

    def reference(self, inputs: Inputs) -> Callable[[], list[torch.Tensor]]:
        rows = widened({name: self._part(name, inputs[name]).cpu() for name in _ROWS})
        out_gradient = self._part("v", inputs["out_gradient"]).cpu().double()
        filters = inputs["conv_weight"].cpu().double().split(self._channels)
        norm_weight = inputs["norm_weight"].cpu().double()
        options = {name: inputs[name] for name in ("l2_norm", "gate_activation", "beta_activation")}
        for name in ("a_log", "dt_bias"):
            options[name] = inputs[name][-rows["v"].shape[2] :].cpu().double()
        activation = functional.silu if inputs["norm_activation"] == "silu" else torch.sigmoid

        def convolved(x: torch.Tensor, taps: torch.Tensor) -> torch.Tensor:
            windows = functional.pad(x.flatten(2), (0, 0, WIDTH - 1, 0)).unfold(1, WIDTH, 1)
            return functional.silu((windows * taps[-windows.shape[2] :]).sum(-1)).view(x.shape)

        def run() -> list[torch.Tensor]:
            leaves = [x.requires_grad_() for x in rows.values()]
            call = {name: convolved(rows[name], x) for name, x in zip("qkv", filters, strict=True)}
            out, _ = run_reference(call | options | {"g": rows["g"], "beta": rows["beta"]})
            out = functional.rms_norm(out, out.shape[-1:], norm_weight, 1e-6)
            out = out * activation(rows["norm_gate"])
            return list(torch.autograd.grad(out, leaves, out_gradient))

        return run

    @property
    def _channels(self) -> list[int]:
        return [self.heads[0] * self.dims[0]] * 2 + [self.heads[1] * self.dims[1]]

    def _call(self, inputs: Inputs) -> Inputs:
        return {name: x for name, x in inputs.items() if name != "out_gradient"}

    def _part(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        heads = 1 if name in ("q", "k") else self.heads[1] // self.heads[0]
        return self._sequence(tensor, len(self.lengths) - 1)[:, :, -heads:]


def _is_of_layer(keyword: str) -> bool:
    return keyword.startswith(("conv_", "norm_"))


ROWS = [
    TrainedLayerRow("trained layer", variant, heads, lengths, target, timing="eager")
    for variant, heads, lengths, target in (
        ("gdn", QWEN, (8192,), 1150),
        ("gdn", QWEN, (1024,) * 8, 1150),
        ("gdn", QWEN, SIX_RAGGED, 1150),
        ("kda", KIMI, (8192,), 2100),
    )
]
