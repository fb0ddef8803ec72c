"""One row of the benchmark: its inputs, our call, its cost and its check.

A kind of row that is not a plain forward call subclasses `Row` in a module named `rows_*.py`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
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


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    expected = expected.double().cpu()
    return float((actual.double().cpu() - expected).norm() / expected.norm())


@dataclass(frozen=True)
class Row:
    group: str
    variant: str  # gdn, kda or gdn2
    heads: tuple[int, int]  # q/k, value
    lengths: tuple[int, ...]  # of each sequence; packed unless all are equal
    target: float | None = None  # microseconds on an H100
    dtype: torch.dtype = torch.bfloat16
    dims: tuple[int, int] = (128, 128)
    layout: str = "kv"
    device: str = "cuda"
    # graph: GPU time, on input sets that exceed L2. host: the caller's time for an eager call.
    # eager: wall time of calls on one input set. dram: the same, on sets that exceed the caches.
    timing: Literal["graph", "host", "eager", "dram"] = "graph"
    in_place: bool = False
    threads: int | None = None
    decay: str = "ordinary"  # a key of LOWEST_GATE
    fused: bool = False  # the L2 norm and the softplus gate run inside the call
    note: str = ""

    @property
    def packed(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def shape(self) -> str:
        count, longest = len(self.lengths), max(self.lengths)
        return f"{count}x({min(self.lengths)}..{longest})" if self.packed else f"{count}x{longest}"

    @property
    def name(self) -> str:
        parts = [
            _VARIANT_NAMES[self.variant],
            "{}/{}".format(*self.heads),
            self.shape,
            ""
            if (self.dtype, self.device) == (torch.bfloat16, "cuda")
            else _TYPE_NAMES[self.dtype],
            "" if self.dims == (128, 128) else "K={} V={}".format(*self.dims),
            "[V,K]" if self.layout == "vk" else "",
            "" if self.decay == "ordinary" else f"{self.decay} decay",
            "fused" if self.fused else "",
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
        if self.device == "cpu":  # fresh memory would add its page faults to the time
            options |= {"out": torch.empty_like(inputs["v"]), "threads": self.threads}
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

    def checker(self, inputs: Inputs) -> Callable[[Any], float]:
        """Maps a call's results to their error against float64, or NaN if any is not finite.

        The reference covers the first and the last head of the first and the last sequence.
        """
        samples = {index: self._reference(inputs, index) for index in {0, len(self.lengths) - 1}}

        def error(results: Any) -> float:
            out, state = results
            if not (out.isfinite().all() and state.isfinite().all()):
                return float("nan")
            return max(
                relative_error(actual, expected)
                for index, sample in samples.items()
                for actual, expected in zip(
                    (self._sequence(out, index), state[index : index + 1, [0, -1]]),
                    sample,
                    strict=True,
                )
            )

        return error

    def _sequence(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        start = sum(self.lengths[:index])
        return tensor.flatten(0, 1)[None, start : start + self.lengths[index]][:, :, [0, -1]]

    def _reference(self, inputs: Inputs, index: int) -> Any:
        sample = {n: self._sequence(inputs[n], index) for n in TOKEN_INPUTS if n in inputs}
        sample["initial_state"] = inputs["initial_state"][index : index + 1, [0, -1]]
        sample |= {name: inputs[name][[0, -1]] for name in ("a_log", "dt_bias") if name in inputs}
        keywords: Inputs = inputs | {name: tensor.cpu().double() for name, tensor in sample.items()}
        keywords |= {"cu_seqlens": None, "output_final_state": True, "algorithm": "reference"}
        return deltarule.gated_delta_rule(**keywords, threads=2)
