"""The one table of a call's keywords: their types, and what the package does with each.

docs/python-api.md explains them.
"""

from collections.abc import Callable, Sequence
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypeAlias,
    TypedDict,
    TypeVar,
    Union,
)

if TYPE_CHECKING:
    import numpy.typing as npt
    import torch

Array: TypeAlias = Union["torch.Tensor", "npt.NDArray[Any]"]
ArrayT = TypeVar("ArrayT", "torch.Tensor", "npt.NDArray[Any]")
Indices: TypeAlias = Array | Sequence[int] | Sequence[Sequence[int]]
Algorithm: TypeAlias = Literal["auto", "recurrent", "chunked", "reference"]
Isa: TypeAlias = Literal["best", "baseline", "avx2", "avx512", "sm80", "sm90"]
StateLayout: TypeAlias = Literal["kv", "vk"]

MAX_CONV_WIDTH = 4


class Keyword(NamedTuple):
    """What a keyword is, beyond its type."""

    kind: Literal["read", "indices", "written", "float", "int", "bool", "str"]
    # In a call that needs a gradient: it gets one, the backward takes it too, only the forward
    # takes it, or it is refused.
    training: Literal["gradient", "both", "forward"] | None = None
    # It stays the same from call to call, so a `Layer` binds it.
    bound: bool = False


class Options(TypedDict, total=False):
    """The keywords of `gated_delta_rule` and `plan`. None is always the default."""

    scale: Annotated[float | None, Keyword("float", "both", bound=True)]
    out: Annotated[Array | None, Keyword("written")]
    cu_seqlens: Annotated[Indices | None, Keyword("indices", "both")]
    head_mapping: Annotated[Literal["grouped", "tiled"], Keyword("str", "both", bound=True)]

    l2_norm: Annotated[bool, Keyword("bool", "both", bound=True)]
    gate_activation: Annotated[
        Literal["log_decay", "softplus", "bounded"], Keyword("str", "both", bound=True)
    ]
    a_log: Annotated[Array | None, Keyword("read", "gradient", bound=True)]
    dt_bias: Annotated[Array | None, Keyword("read", "gradient", bound=True)]
    gate_lower_bound: Annotated[float | None, Keyword("float", "both", bound=True)]
    gate_cap: Annotated[float | None, Keyword("float", "both", bound=True)]
    single_decay: Annotated[bool, Keyword("bool", bound=True)]
    beta_activation: Annotated[
        Literal["identity", "sigmoid", "double_sigmoid"], Keyword("str", "both", bound=True)
    ]

    initial_state: Annotated[Array | None, Keyword("read", "gradient")]
    output_final_state: Annotated[bool, Keyword("bool", "forward")]
    final_state: Annotated[Array | None, Keyword("written")]
    state_layout: Annotated[StateLayout, Keyword("str", "both", bound=True)]
    state_limit: Annotated[float | None, Keyword("float", bound=True)]
    rounding_seed: Annotated[Array | Sequence[int] | None, Keyword("indices", bound=True)]

    read_slots: Annotated[Indices | None, Keyword("indices")]
    write_slots: Annotated[Indices | None, Keyword("indices")]
    has_initial_state: Annotated[Indices | None, Keyword("indices")]
    padding_slot: Annotated[int | None, Keyword("int", bound=True)]
    token_states: Annotated[Array | None, Keyword("written")]
    token_slots: Annotated[Indices | None, Keyword("indices")]
    checkpoints: Annotated[Array | None, Keyword("written")]
    checkpoint_positions: Annotated[Indices | None, Keyword("indices")]
    checkpoint_slots: Annotated[Indices | None, Keyword("indices")]
    faults: Annotated[Array | None, Keyword("written", "forward", bound=True)]

    parents: Annotated[Indices | None, Keyword("indices")]
    accepted: Annotated[Indices | None, Keyword("indices")]
    log: Annotated[Array | None, Keyword("written", bound=True)]
    log_mode: Annotated[Literal["verify", "decode", "flush"], Keyword("str")]

    conv_weight: Annotated[Array | None, Keyword("read", "gradient", bound=True)]
    conv_bias: Annotated[Array | None, Keyword("read", "gradient", bound=True)]
    conv_state: Annotated[Array | None, Keyword("written", "gradient", bound=True)]
    conv_token_states: Annotated[Array | None, Keyword("written")]
    conv_checkpoints: Annotated[Array | None, Keyword("written")]
    norm_gate: Annotated[Array | None, Keyword("read", "gradient")]
    norm_weight: Annotated[Array | None, Keyword("read", "gradient", bound=True)]
    norm_activation: Annotated[Literal["silu", "sigmoid"], Keyword("str", "both", bound=True)]
    norm_epsilon: Annotated[float | None, Keyword("float", "both", bound=True)]

    invariant: Annotated[bool, Keyword("bool", "both", bound=True)]
    algorithm: Annotated[Algorithm, Keyword("str", "both", bound=True)]
    isa: Annotated[Isa, Keyword("str", "both", bound=True)]
    threads: Annotated[int | None, Keyword("int", "both", bound=True)]
    workspace: Annotated[Array | None, Keyword("written", "forward", bound=True)]


KEYWORDS: dict[str, Keyword] = {
    name: annotation.__metadata__[0] for name, annotation in Options.__annotations__.items()
}


def _names(chosen: Callable[[Keyword], bool]) -> tuple[str, ...]:
    return tuple(name for name, keyword in KEYWORDS.items() if chosen(keyword))


INPUTS = ("q", "k", "v", "g", "beta", "w")
INDICES = _names(lambda keyword: keyword.kind == "indices")
WRITTEN = _names(lambda keyword: keyword.kind == "written")
BOUND = _names(lambda keyword: keyword.bound)
FORWARD_ONLY = _names(lambda keyword: keyword.training == "forward")
LAYER = tuple(name for name in KEYWORDS if name.startswith(("conv_", "norm_")))
# In the order of deltarule_gradients.
DIFFERENTIABLE = (*INPUTS, *_names(lambda keyword: keyword.training == "gradient"))
# The tensors of a differentiable call.
TENSORS = (*DIFFERENTIABLE, *(name for name in INDICES if KEYWORDS[name].training))
# What is no tensor, with its type in an operator's schema.
SCALARS = {
    name: keyword.kind
    for name, keyword in KEYWORDS.items()
    if keyword.kind in ("float", "int", "bool", "str") and name not in FORWARD_ONLY
}
# Those of them that a differentiable call takes.
SETTINGS = {name: kind for name, kind in SCALARS.items() if KEYWORDS[name].training}
