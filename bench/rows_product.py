"""Gated DeltaProduct: prefill, decode, and forward plus backward."""

from __future__ import annotations

import importlib
from dataclasses import dataclass

import torch

from bench.row import Inputs, Peer, Row, Run
from bench.rows_backward import BackwardRow
from deltarule.product import gated_delta_product

_HEADS = (32, 32)  # FLA needs as many q/k heads as value heads


def _as_steps(inputs: Inputs, steps: int) -> Inputs:
    """The Gated DeltaNet call with a token for each step. The first decays, the last reads."""
    no_decay = -1e4 if "gate_activation" in inputs else 0.0
    rows = {}
    for name, step, others in (("q", steps - 1, 0.0), ("g", 0, no_decay)):
        x = inputs[name]
        rows[name] = x.new_full((len(x), x.shape[1] * steps, *x.shape[2:]), others)
        rows[name][:, step::steps] = x
    return inputs | rows


@dataclass(frozen=True)
class ProductRow(Row):
    steps: int = 2

    @property
    def name(self) -> str:
        return f"{super().name.replace('GDN', 'GDP', 1)} n={self.steps}"

    @property
    def _over_steps(self) -> Row:
        lengths = tuple(length * self.steps for length in self.lengths)
        return Row("", "gdn", self.heads, lengths, None, self.dtype, self.dims, device=self.device)

    def make_inputs(self, seed: int) -> Inputs:
        over_steps = self._over_steps.make_inputs(seed + 1000)
        return super().make_inputs(seed) | {name: over_steps[name] for name in ("k", "v", "beta")}

    def ours(self, inputs: Inputs) -> Run:
        options: Inputs = {"num_householder": self.steps, "threads": self.threads}
        return lambda: gated_delta_product(**inputs, **options, output_final_state=True)

    def theirs(self, peer: Peer, inputs: Inputs) -> Run | None:
        """FLA, called as its layer calls it."""
        if peer.name != "FLA" or self.device == "cpu" or self.fused:
            return None
        keywords: Inputs = {name: x for name, x in inputs.items() if torch.is_tensor(x)}
        keywords["output_final_state"] = True
        if max(self.lengths) > 1:
            product = importlib.import_module("fla.ops.gated_delta_product")
            return lambda: product.chunk_gated_delta_product(**keywords, num_householder=self.steps)
        rule = importlib.import_module("fla.ops.gated_delta_rule")

        def decode() -> tuple[torch.Tensor, torch.Tensor]:
            out, state = rule.fused_recurrent_gated_delta_rule(**_as_steps(keywords, self.steps))
            return out[:, -1:].contiguous(), state

        return decode

    def kernel(self, inputs: Inputs) -> str:
        return self._over_steps.kernel(self._over_steps.make_inputs(0))

    def moved_bytes(self, inputs: Inputs) -> int:
        unread: int = inputs["v"].nbytes // self.steps * (self.steps - 1)  # no output for these
        return super().moved_bytes(inputs) - unread

    def flops(self) -> int:
        """Two products with the state for each step, and one for the read."""
        return super().flops() * (2 * self.steps + 1) // 3

    def run_reference(self, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        out, state = super().run_reference(_as_steps(inputs, self.steps))
        return out[:, self.steps - 1 :: self.steps], state

    def _sequence(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        if tensor.shape[:2].numel() == sum(self.lengths):
            return super()._sequence(tensor, index)
        return self._over_steps._sequence(tensor, index)


@dataclass(frozen=True)
class ProductBackwardRow(BackwardRow, ProductRow):
    pass


# These have no time as their target: it is half of FLA's.
ROWS = [
    ProductRow("product", "gdn", _HEADS, (8192,)),
    ProductRow("product", "gdn", _HEADS, (8192,), steps=3, dims=(128, 64)),
    ProductRow("product", "gdn", _HEADS, (1024,) * 8),
    *(ProductRow("product", "gdn", _HEADS, (1,) * batch) for batch in (1, 8, 64)),
    ProductBackwardRow("product", "gdn", _HEADS, (8192,), timing="eager", note="with backward"),
]
