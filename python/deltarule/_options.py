"""The keywords of a call, and their types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, TypeVar

if TYPE_CHECKING:
    import numpy.typing as npt
    import torch

Array: TypeAlias = "torch.Tensor | npt.NDArray[Any]"
ArrayT = TypeVar("ArrayT", "torch.Tensor", "npt.NDArray[Any]")
Indices: TypeAlias = "Array | Sequence[int] | Sequence[Sequence[int]]"
Algorithm: TypeAlias = Literal["auto", "recurrent", "chunked", "reference"]
Isa: TypeAlias = Literal["best", "baseline", "avx2", "avx512", "sm80", "sm90"]


class Options(TypedDict, total=False):
    """The keywords of `plan` and of `gated_delta_rule`, which describes them."""

    scale: float | None
    initial_state: Array | None
    output_final_state: bool
    final_state: Array | None
    out: Array | None
    cu_seqlens: Indices | None
    state_layout: Literal["kv", "vk"]
    head_mapping: Literal["grouped", "tiled"]

    l2_norm: bool
    gate_activation: Literal["log_decay", "softplus", "bounded"]
    a_log: Array | None
    dt_bias: Array | None
    gate_lower_bound: float | None
    gate_cap: float | None
    beta_activation: Literal["identity", "sigmoid", "double_sigmoid"]
    state_limit: float | None

    read_slots: Indices | None
    write_slots: Indices | None
    has_initial_state: Indices | None
    padding_slot: int | None
    token_states: Array | None
    token_slots: Indices | None
    checkpoints: Array | None
    checkpoint_positions: Indices | None
    checkpoint_slots: Indices | None
    faults: Array | None
    invariant: bool

    parents: Indices | None
    accepted: Indices | None
    log: Array | None
    log_mode: Literal["verify", "decode"]

    conv_weight: Array | None
    conv_bias: Array | None
    conv_state: Array | None
    norm_gate: Array | None
    norm_weight: Array | None
    norm_activation: Literal["silu", "sigmoid"]
    norm_epsilon: float | None

    algorithm: Algorithm
    isa: Isa
    threads: int | None
    workspace: Array | None
