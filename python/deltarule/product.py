"""Gated DeltaProduct: several writes for each token, after one decay and before one read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from deltarule import _steps
from deltarule._api import gated_delta_rule
from deltarule._options import KEYWORDS

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from deltarule._options import Options

__all__ = ["gated_delta_product"]

# The other keywords count tokens or act on each one, and would take a step for a token.
_TAKEN = frozenset(
    (
        *("scale", "cu_seqlens", "head_mapping"),
        *("l2_norm", "gate_activation", "a_log", "dt_bias", "beta_activation"),
        *("initial_state", "output_final_state", "final_state", "state_layout", "rounding_seed"),
        *("read_slots", "write_slots", "has_initial_state", "padding_slot", "faults"),
        *("invariant", "algorithm", "isa", "threads"),
    )
)


def gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    num_householder: int,
    **options: Unpack[Options],
) -> tuple[Tensor, Tensor | None]:
    """`deltarule.gated_delta_rule` with n = `num_householder` steps for each token::

        S = exp(g) S
        S = S + beta_j k_j (v_j - S^T k_j)^T    for j = 1 to n
        out = scale * S^T q

    Args:
        q: [B, T, H, K].
        k: [B, T n, H, K]. A token's steps are consecutive rows, here and in v and beta.
        v: [B, T n, HV, V].
        g: the log decay, [B, T, H or HV]. None is no decay.
        beta: [B, T n, H or HV]. None is 1.
        options: those of `gated_delta_rule` that the manual's "Gated DeltaProduct" lists.
            `cu_seqlens` counts tokens.

    Returns:
        The output [B, T, HV, V], and the final state, or None if none was asked for.
    """
    keywords: dict[str, Any] = dict(options)
    for name, value in keywords.items():
        if name in KEYWORDS and name not in _TAKEN and value is not None:
            raise ValueError(f"{name}: expected None, since Gated DeltaProduct does not take it")
    inputs = _steps.as_steps((q, k, v, g, beta), num_householder, keywords)
    if (out := _steps.decode_output(inputs, num_householder, keywords)) is not None:
        keywords["out"] = out
    out, state = gated_delta_rule(*inputs, **keywords)
    return _steps.last_steps(out, num_householder), state
