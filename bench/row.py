"""One row of the benchmark: its inputs, our call, its cost and its check.

A kind of row that is not a plain forward call subclasses `Row` in a module named `rows_*.py`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

import deltarule

Inputs = dict[str, Any]  # keywords of deltarule.gated_delta_rule
Run = Callable[[], Any]  # one call; a forward row's returns (out, final state)

TOKEN_INPUTS = ("q", "k", "v", "g", "beta", "w")
BOUNDS = {torch.float32: 1e-5, torch.bfloat16: 5e-3, torch.float16: 1.5e-3}
LOWEST_GATE = {"ordinary": -0.1, "zero": 0.0, "strong": -20.0}
_TYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_VARIANT_NAMES = {"gdn": "GDN", "kda": "KDA", "gdn2": "GDN-2"}


@dataclass(frozen=True)
class Peer:
    """Another implementation. `prepare` returns its call, or None for a row it does not cover.

    What `prepare` does, such as changing a layout, is not timed.
    """

    name: str
    prepare: Callable[[Row, Inputs], Run | None]
    module: str | None = None  # the peer is missing unless this can be imported
    distribution: str | None = None  # whose version is reported
    library: Path | None = None  # the peer is missing unless this has been built


def widened(inputs: Inputs) -> Inputs:
    return {name: x.double() if torch.is_tensor(x) else x for name, x in inputs.items()}


def run_reference(inputs: Inputs) -> Any:
    return deltarule.gated_delta_rule(
        **inputs, output_final_state=True, algorithm="reference", threads=2
    )


@dataclass(frozen=True)
class Row:
    group: str
    variant: str  # gdn, kda or gdn2
    heads: tuple[int, int]  # q/k, value
    lengths: tuple[int, ...]  # of each sequence; packed if they differ
    target: float | None = None  # microseconds on an H100
    dtype: torch.dtype = torch.bfloat16
    dims: tuple[int, int] = (128, 128)
    layout: str = "kv"
    always_packed: bool = False  # as engines pass even sequences of one length
    device: str = "cuda"
    # graph: GPU time, on input sets that exceed L2. host: the caller's time for an eager call.
    # eager: wall time of calls on one input set. dram: the same, on sets that exceed the caches.
    timing: Literal["graph", "host", "eager", "dram"] = "graph"
    in_place: bool = False
    threads: int | None = None
    decay: str = "ordinary"  # a key of LOWEST_GATE
    fused: bool = False  # the L2 norm and the softplus gate run inside the call
    shared_kb: int = 0  # plans as for a GPU with this much shared memory a block
    note: str = ""
    without_peers: tuple[str, ...] = ()

    @property
    def packed(self) -> bool:
        return self.always_packed or len(set(self.lengths)) > 1

    @property
    def shape(self) -> str:
        count, shortest, longest = len(self.lengths), min(self.lengths), max(self.lengths)
        return f"{count}x{longest}" if shortest == longest else f"{count}x({shortest}..{longest})"

    @property
    def name(self) -> str:
        parts = [
            _VARIANT_NAMES[self.variant],
            "{}/{}".format(*self.heads),
            self.shape,
            "packed" if self.always_packed else "",
            ""
            if (self.dtype, self.device) == (torch.bfloat16, "cuda")
            else _TYPE_NAMES[self.dtype],
            "" if self.dims == (128, 128) else "K={} V={}".format(*self.dims),
            "[V,K]" if self.layout == "vk" else "",
            "" if self.decay == "ordinary" else f"{self.decay} decay",
            "fused" if self.fused else "",
            f"in {self.shared_kb} KB" if self.shared_kb else "",
            f"threads={self.threads}" if self.threads else "",
            self.note,
        ]
        return " ".join(filter(None, parts))

    @property
    def bound(self) -> float:
        return BOUNDS[self.dtype]

    def make_inputs(self, seed: int) -> Inputs:
        generator = torch.Generator(self.device).manual_seed(seed)
        rows = (1, sum(self.lengths)) if self.packed else (len(self.lengths), self.lengths[0])
        (qk_heads, heads), (key_dim, value_dim) = self.heads, self.dims

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=self.device)

        def uniform(*channels: int) -> torch.Tensor:
            return torch.rand((*rows, heads, *channels), generator=generator, device=self.device)

        def keys() -> torch.Tensor:
            raw = normal(*rows, qk_heads, key_dim)
            return (raw if self.fused else raw / raw.norm(dim=-1, keepdim=True)).to(self.dtype)

        state_dims = self.dims if self.layout == "kv" else self.dims[::-1]
        inputs: Inputs = {
            "q": keys(),
            "k": keys(),
            "v": normal(*rows, heads, value_dim).to(self.dtype),
            "g": LOWEST_GATE[self.decay]
            * (uniform() if self.variant == "gdn" else uniform(key_dim)),
            "beta": uniform(key_dim).to(self.dtype) if self.variant == "gdn2" else uniform(),
            "initial_state": normal(len(self.lengths), heads, *state_dims).div_(10),
            "state_layout": self.layout,
        }
        if self.variant == "gdn2":
            inputs["w"] = uniform(value_dim).to(self.dtype)
        if self.packed:
            offsets = [0, *itertools.accumulate(self.lengths)]
            inputs["cu_seqlens"] = torch.tensor(offsets, device=self.device)
        if self.fused:  # a raw gate that softplus maps back onto the same decay
            inputs["g"] = inputs["g"].neg().clamp_min(1e-30).expm1().log()
            inputs["a_log"] = torch.zeros(heads, device=self.device)
            inputs["dt_bias"] = torch.zeros(inputs["g"].shape[2:], device=self.device)
            inputs |= {"gate_activation": "softplus", "l2_norm": True}
        return inputs

    def ours(self, inputs: Inputs) -> Run:
        options: Inputs = {"output_final_state": True}
        if self.in_place:
            options = {"final_state": inputs["initial_state"]}
        if self.threads:
            options["threads"] = self.threads
        # On a CPU, fresh memory would add its page faults to the time.
        if self.threads and not inputs["v"].requires_grad:
            options["out"] = torch.empty_like(inputs["v"])
        keywords = inputs | options
        return lambda: deltarule.gated_delta_rule(**keywords)

    def theirs(self, peer: Peer, inputs: Inputs) -> Run | None:
        return peer.prepare(self, inputs)

    def kernel(self, inputs: Inputs) -> str:
        return deltarule.plan(**inputs, output_final_state=True).kernel

    def moved_bytes(self, inputs: Inputs) -> int:
        """Every input read once, the output and the state written once."""
        names = (*TOKEN_INPUTS, "v", "initial_state", "initial_state")
        return sum(inputs[name].nbytes for name in names if name in inputs)

    def flops(self) -> int:
        """The recurrence's three products with the state."""
        return 6 * sum(self.lengths) * self.heads[1] * self.dims[0] * self.dims[1]

    def extras(self, run: Run) -> dict[str, float]:
        """Further figures of one implementation, by name."""
        return {}

    def sample(self, results: Any) -> list[torch.Tensor]:
        """What is checked: the first and the last head of the first and the last sequence."""
        out, state = results
        return [
            part
            for index in self._checked_sequences
            for part in (self._sequence(out, index)[:, :, [0, -1]], state[[index]][:, [0, -1]])
        ]

    def reference(self, inputs: Inputs) -> Callable[[], list[torch.Tensor]]:
        """A job that computes `sample` in float64. It runs on another thread, off the GPU."""
        calls = [self._excerpt(inputs, n, [0, -1], [0, -1]) for n in self._checked_sequences]
        return lambda: [part for call in calls for part in self.run_reference(widened(call))]

    def run_reference(self, inputs: Inputs) -> Any:
        return run_reference(inputs)

    @property
    def _checked_sequences(self) -> list[int]:
        return sorted({0, len(self.lengths) - 1})

    def _sequence(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        start = sum(self.lengths[:index])
        return tensor.flatten(0, 1)[None, start : start + self.lengths[index]]

    def _excerpt(self, inputs: Inputs, index: int, qk_heads: list[int], heads: list[int]) -> Inputs:
        """The call for some heads of one sequence, copied to the CPU."""
        tensors = {
            name: self._sequence(inputs[name], index)[
                :, :, qk_heads if name in ("q", "k") else heads
            ]
            for name in TOKEN_INPUTS
            if name in inputs
        }
        tensors["initial_state"] = inputs["initial_state"][[index]][:, heads]
        tensors |= {name: inputs[name][heads] for name in ("a_log", "dt_bias") if name in inputs}
        options = {name: value for name, value in inputs.items() if not torch.is_tensor(value)}
        return options | {name: tensor.detach().cpu() for name, tensor in tensors.items()}
