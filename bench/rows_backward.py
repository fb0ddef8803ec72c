"""Forward plus backward through autograd, as eager calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from bench.row import TOKEN_INPUTS, Inputs, Peer, Row, Run, widened
from bench.rows_forward import KIMI, QWEN

_OUT_GRADIENT = "out_gradient"


def _leaves(inputs: Inputs) -> list[torch.Tensor]:
    return [inputs[name].requires_grad_() for name in TOKEN_INPUTS if name in inputs]


def _with_backward(prepare: Callable[[Inputs], Run | None], inputs: Inputs) -> Run | None:
    """A run that returns the gradients of q, k, v and the gates."""
    keywords = dict(inputs)
    out_gradient, leaves = keywords.pop(_OUT_GRADIENT), _leaves(keywords)
    forward = prepare(keywords)
    if forward is None:
        return None
    # The graph is retained for the sake of what a peer's `prepare` put at its start.
    return lambda: torch.autograd.grad(forward()[0], leaves, out_gradient, retain_graph=True)


@dataclass(frozen=True)
class BackwardRow(Row):
    @property
    def bound(self) -> float:
        return 2 * super().bound

    def make_inputs(self, seed: int) -> Inputs:
        inputs = super().make_inputs(seed)
        return inputs | {_OUT_GRADIENT: inputs["v"][:, : inputs["q"].shape[1]].flip(1, 3)}

    def ours(self, inputs: Inputs) -> Run:
        run = _with_backward(super().ours, inputs)
        assert run
        return run

    def theirs(self, peer: Peer, inputs: Inputs) -> Run | None:
        return _with_backward(functools.partial(super().theirs, peer), inputs)

    def kernel(self, inputs: Inputs) -> str:
        return super().kernel({name: x for name, x in inputs.items() if name != _OUT_GRADIENT})

    def moved_bytes(self, inputs: Inputs) -> int:
        """The forward's; then the inputs and the output's gradient in, and gradients out."""
        tokens = sum(inputs[name].nbytes for name in TOKEN_INPUTS if name in inputs)
        return int(super().moved_bytes(inputs) + 2 * tokens + inputs[_OUT_GRADIENT].nbytes)

    def extras(self, run: Run) -> dict[str, float]:
        if self.device == "cpu":
            return {}
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return {"peak MB": (torch.cuda.max_memory_allocated() - before) / 1e6}

    def sample(self, results: Any) -> list[torch.Tensor]:
        """Every gradient of the last sequence's last q/k head and of its value heads."""
        siblings, last = self.heads[1] // self.heads[0], len(self.lengths) - 1
        counts = [1, 1] + [siblings] * (len(results) - 2)
        return [self._sequence(x, last)[:, :, -n:] for x, n in zip(results, counts, strict=True)]

    def reference(self, inputs: Inputs) -> Callable[[], list[torch.Tensor]]:
        heads, last = list(range(-self.heads[1] // self.heads[0], 0)), len(self.lengths) - 1
        call = widened(self._excerpt(inputs, last, [-1], heads))
        out_gradient = self._sequence(inputs[_OUT_GRADIENT], last)[:, :, heads].cpu().double()
        leaves = _leaves(call)
        return lambda: list(torch.autograd.grad(self.run_reference(call)[0], leaves, out_gradient))


ROWS = [
    BackwardRow("backward", variant, heads, lengths, target, timing="eager")
    for variant, heads, lengths, target in (
        ("gdn", QWEN, (8192,), 750),
        ("gdn", QWEN, (1024,) * 8, 700),
        ("kda", KIMI, (8192,), 1800),
        ("gdn2", KIMI, (8192,), None),  # a third of FLA's time
    )
] + [
    BackwardRow("backward", "gdn", QWEN, (8192,), fused=True, timing="eager"),
    BackwardRow("backward", "kda", KIMI, (8192,), fused=True, timing="eager"),
    *(
        BackwardRow(
            "cpu backward", "gdn", QWEN, (n,), dtype=torch.float32, device="cpu", timing="eager"
        )
        for n in (512, 2048)
    ),
]
