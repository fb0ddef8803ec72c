"""The serving rows: drafts, deferred decode, pools, mixed batches, checkpoints and invariance."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import torch

import deltarule
from bench.row import TOKEN_INPUTS, Inputs, Peer, Row, Run
from bench.rows_forward import KIMI, QWEN


@dataclass(frozen=True)
class ServingRow(Row):
    """A forward call with further keywords, which no peer is given."""

    def keywords(self, inputs: Inputs) -> Inputs:
        return {"output_final_state": True}

    def ours(self, inputs: Inputs) -> Run:
        keywords = inputs | self.keywords(inputs)
        return lambda: deltarule.gated_delta_rule(**keywords)

    def theirs(self, peer: Peer, inputs: Inputs) -> Run | None:
        return None

    def kernel(self, inputs: Inputs) -> str:
        return deltarule.plan(**inputs | self.keywords(inputs)).kernel

    def states_written(self) -> float:
        """By each sequence, in the mean."""
        return 1

    def moved_bytes(self, inputs: Inputs) -> int:
        further = (self.states_written() - 1) * inputs["initial_state"].nbytes
        return super().moved_bytes(inputs) + int(further)

    def _indices(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class PoolRow(ServingRow):
    note: str = "slots of a pool"

    def keywords(self, inputs: Inputs) -> Inputs:
        slots = self._indices(range(len(self.lengths)))
        return {"final_state": inputs["initial_state"], "read_slots": slots}


@dataclass(frozen=True)
class InvariantRow(ServingRow):
    note: str = "invariant"

    def keywords(self, inputs: Inputs) -> Inputs:
        return {"output_final_state": True, "invariant": True}


@dataclass(frozen=True)
class CheckpointRow(ServingRow):
    spacing: int = 1024

    def keywords(self, inputs: Inputs) -> Inputs:
        positions = list(range(self.spacing, self.lengths[0], self.spacing))
        state, count = inputs["initial_state"], len(self.lengths)
        slots = self._indices(range(count * len(positions))).view(count, -1)
        return {
            "output_final_state": True,
            "checkpoints": state.new_empty(slots.numel(), *state.shape[1:]),
            "checkpoint_positions": self._indices([positions] * count),
            "checkpoint_slots": slots,
        }

    def states_written(self) -> float:
        return 1 + (self.lengths[0] - 1) // self.spacing


@dataclass(frozen=True)
class SnapshotRow(ServingRow):
    note: str = "a state per token"

    def keywords(self, inputs: Inputs) -> Inputs:
        state = inputs["initial_state"]
        return {"token_states": state.new_empty(len(state), self.lengths[0], *state.shape[1:])}

    def ours(self, inputs: Inputs) -> Run:
        keywords = inputs | self.keywords(inputs)
        return lambda: (deltarule.gated_delta_rule(**keywords)[0], keywords["token_states"][:, -1])

    def states_written(self) -> float:
        return self.lengths[0]


@dataclass(frozen=True)
class LogRow(ServingRow):
    """Every draft is accepted, and the log is so small that each call commits the last one's."""

    note: str = "verify from a log"

    def keywords(self, inputs: Inputs) -> Inputs:
        return self._logged(inputs, self.lengths[0]) | {"accepted": self._indices(self.lengths)}

    def ours(self, inputs: Inputs) -> Run:
        keywords = inputs | self.keywords(inputs)
        return lambda: (deltarule.gated_delta_rule(**keywords)[0], keywords)

    def sample(self, results: Any) -> list[torch.Tensor]:
        out, keywords = results
        names = ("accepted", "state_layout", "conv_weight", "conv_state")
        options = {name: keywords.get(name) for name in names}
        deltarule.flush_log(keywords["final_state"], keywords["log"], **options)
        return super().sample((out, keywords["final_state"]))

    def _logged(self, inputs: Inputs, capacity: int) -> Inputs:
        pool = inputs["initial_state"]
        log = deltarule.new_log(pool, capacity, state_layout=inputs["state_layout"])
        return {"final_state": pool, "log": log}


@dataclass(frozen=True)
class DeferredRow(LogRow):
    """The sequences' logs fill at different steps, so that each call takes the mean time."""

    note: str = "state written every 8th token"
    capacity: int = 8

    def keywords(self, inputs: Inputs) -> Inputs:
        keywords: Inputs = self._logged(inputs, self.capacity) | {"log_mode": "decode"}
        idle: Inputs = {x: torch.zeros_like(inputs[x]) for x in TOKEN_INPUTS if x in inputs}
        idle |= {name: inputs[name] for name in ("initial_state", "state_layout")}
        for step in range(1, self.capacity):
            slots = [n if n % self.capacity >= step else -1 for n in range(len(self.lengths))]
            deltarule.gated_delta_rule(**keywords | idle, read_slots=slots)
        return keywords

    def states_written(self) -> float:
        return 1 / self.capacity


def _decode() -> list[Row]:
    kinds = ((SnapshotRow, 4, 240), (LogRow, 4, 110), (DeferredRow, 1, 62))
    variants = (("gdn", QWEN, 1.0), ("kda", KIMI, 1.05), ("gdn2", KIMI, 1.05))
    return [
        kind("verify", variant, heads, (tokens,) * 64, target * slack, layout=layout)
        for (variant, heads, slack), (kind, tokens, target), layout in itertools.product(
            variants, kinds, ("kv", "vk")
        )
    ]


def _batches() -> list[Row]:
    """Each is to be compared with the plain row of its shape."""
    return [
        *(PoolRow("serving", "gdn", QWEN, (1,) * count, layout="vk") for count in (1, 64)),
        ServingRow("serving", "gdn", QWEN, (1,) * 64 + (2048,), note="decodes and a prompt"),
        CheckpointRow("serving", "gdn", QWEN, (8192,), note="7 checkpoints"),
        CheckpointRow("serving", "gdn", QWEN, (1024,) * 8, note="a checkpoint each", spacing=512),
        *(
            InvariantRow("serving", "gdn", QWEN, lengths)
            for lengths in ((8192,), (1024,) * 8, (1,) * 64)
        ),
    ]


ROWS = [*_decode(), *_batches()]
