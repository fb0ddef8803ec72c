"""The public calls."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from deltarule import _arrays, _eager, _native
from deltarule._options import Algorithm, ArrayT, Isa, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

if _arrays.TORCH_TENSOR:
    from deltarule import _autograd


class Fault(enum.IntFlag):
    """Faults in index data, as ORed into `faults`. Each skips its sequence."""

    CU_SEQLENS = 1
    SLOT = 2
    ACCEPTED = 4
    CHECKPOINT = 8
    DRAFTS = 16


class Plan(NamedTuple):
    """How a call would run."""

    kernel: str
    algorithm: Algorithm
    workspace_bytes: int


def gated_delta_rule(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: ArrayT | None = None,
    beta: ArrayT | None = None,
    w: ArrayT | None = None,
    **options: Unpack[Options],
) -> tuple[ArrayT, ArrayT | None]:
    """Runs the gated delta rule on PyTorch tensors (CPU or CUDA) or NumPy arrays.

    For each token, with a state S of K rows and V columns per sequence and value head::

        S = Diag(exp(g)) S
        S = S + k (w * v - S^T (beta * k))^T
        out = scale * S^T q

    The gates' shapes select the variant: DeltaNet, Gated DeltaNet, KDA or GDN-2. HG below is H or
    HV. A CUDA call runs on the current stream, and a CUDA graph can capture it. With PyTorch it is
    differentiable, and works under autocast and `torch.compile`.

    Args:
        q, k: [B, T, H, K]; float32, bfloat16 or float16.
        v: [B, T, HV, V], where HV is a multiple of H.
        g: the log decay, [B, T, HG] or [B, T, HG, K]. None is no decay.
        beta: the erase gate, [B, T, HG] or [B, T, HG, K]. None is 1.
        w: the write gate [B, T, HG, V] that goes with a per-channel beta. None is beta.
        options: the keywords of `deltarule.Options`, which the manual's "Python API" explains.
            The common ones are `initial_state` [N, HV, K, V], `output_final_state`, `cu_seqlens`
            [N + 1], `l2_norm` and `scale`.

    Returns:
        The output [B, T, HV, V], and the final state, or None if none was asked for.

    Raises:
        TypeError, ValueError: naming the argument. Nothing has been written. Bad indices that lie
            on a GPU give NaN instead, and the next call on that GPU raises.
    """
    inputs = q, k, v, g, beta, w
    keywords: dict[str, Any] = options  # type: ignore[assignment]
    if _arrays.TORCH_TENSOR and _autograd.is_involved(inputs, keywords):
        return _autograd.call(inputs, keywords)
    return _eager.forward(inputs, keywords)


def plan(
    q: ArrayT,
    k: ArrayT,
    v: ArrayT,
    g: ArrayT | None = None,
    beta: ArrayT | None = None,
    w: ArrayT | None = None,
    **options: Unpack[Options],
) -> Plan:
    """Checks the arguments of `gated_delta_rule` and says how it would run. Allocates nothing."""
    kernel, algorithm, workspace_bytes = _eager.plan((q, k, v, g, beta, w), dict(options))
    return Plan(kernel, get_args(Algorithm)[algorithm], workspace_bytes)


def supports(isa: Isa, device_index: int = 0) -> bool:
    """Whether this build can run `isa` here; "sm80" and "sm90" ask about that CUDA device."""
    return _native.supports(isa, device_index)
