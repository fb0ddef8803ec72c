"""Replaces TileGym's `recurrent_gated_delta_rule`."""

from __future__ import annotations

from torch import Tensor

from deltarule.compat._casts import call_with_any_types

__all__ = ["recurrent_gated_delta_rule"]


def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: object,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet on [B, T, H, D] inputs, with a float32 state [B, H, K, V].

    Further keywords are ignored, as TileGym ignores them. Long inputs take the chunked algorithm.
    """
    return call_with_any_types(
        query,
        key,
        value,
        g,
        beta,
        out_like=query,
        initial_state=initial_state,
        output_final_state=output_final_state,
        l2_norm=use_qk_l2norm_in_kernel,
    )
