"""Replaces flash-linear-attention's delta-rule functions, with the signatures of FLA 0.6.

Inputs are [B, T, heads, ...] and states [N, HV, K, V]. The `chunk_` and `fused_recurrent_`
functions both let the library choose the algorithm. A keyword that would change the result is
honoured or refused. These only steer FLA's own kernels and have no effect here: `cu_seqlens_cpu`,
`chunk_indices`, `disable_recompute`, `safe_gate`, `use_graph` and `max_num_seqs`. `chunk_size`
only spaces the states that `return_intermediate_states` returns.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from deltarule.compat._casts import call_with_any_types
from deltarule.compat._fla_call import (
    beta_activation,
    gate_options,
    refuse,
    require_rank,
    run_chunked,
    state_layout,
)

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gdn2",
    "chunk_kda",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn2",
    "fused_recurrent_kda",
]

_PER_HEAD = "[B, T, HV]"
_PER_KEY_CHANNEL = "[B, T, HV, K]"


def _options(
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    l2_norm: bool,
    cu_seqlens: Tensor | None,
) -> dict[str, Any]:
    return {
        "scale": scale,
        "initial_state": initial_state,
        "output_final_state": output_final_state,
        "l2_norm": l2_norm,
        "cu_seqlens": cu_seqlens,
    }


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    **kwargs: Any,
) -> Any:
    """Gated DeltaNet. Returns (output, final state), and the chunks' states if asked."""
    require_rank(g, "g", _PER_HEAD)
    require_rank(beta, "beta", _PER_HEAD)
    options = _options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    options["beta_activation"] = beta_activation(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if use_gate_in_kernel:
        options |= gate_options(g, A_log, dt_bias, None)
    return run_chunked(
        (q, k, v, g, beta, None),
        options,
        cp_context=cp_context,
        chunk_size=chunk_size,
        return_intermediate_states=return_intermediate_states,
        use_graph=use_graph,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet; `gk` adds a decay per key channel. Returns (output, final state)."""
    require_rank(g, "g", _PER_HEAD)
    require_rank(gk, "gk", _PER_KEY_CHANNEL)
    require_rank(beta, "beta", _PER_HEAD)
    if gv is not None:
        raise refuse("gv", "None (there is no decay per value channel)", "a tensor")
    options = _options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    options["beta_activation"] = beta_activation(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if use_gate_in_kernel:
        options |= gate_options(g, A_log, dt_bias, None)
    if gk is not None:
        if use_gate_in_kernel:
            raise refuse("gk", "None with use_gate_in_kernel=True", "a tensor")
        g = gk if g is None else gk.float() + g[..., None]
    if beta is None and use_beta_sigmoid_in_kernel:
        beta = v.new_ones(v.shape[:3])
    return call_with_any_types(q, k, v, g, beta, out_like=v, **options)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    **kwargs: Any,
) -> Any:
    """KDA. Returns (output, final state), and the chunks' states if asked."""
    require_rank(g, "g", _PER_KEY_CHANNEL)
    require_rank(beta, "beta", _PER_HEAD)
    options = _options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    options["beta_activation"] = beta_activation(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if use_gate_in_kernel:
        options |= gate_options(g, A_log, dt_bias, lower_bound)
    return run_chunked(
        (q, k, v, g, beta, None),
        options,
        cp_context=cp_context,
        chunk_size=chunk_size,
        return_intermediate_states=return_intermediate_states,
        use_graph=use_graph,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """KDA. Returns (output, final state)."""
    require_rank(g, "g", _PER_KEY_CHANNEL)
    require_rank(beta, "beta", _PER_HEAD)
    options = _options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    options["beta_activation"] = beta_activation(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if use_gate_in_kernel:
        options |= gate_options(g, A_log, dt_bias, lower_bound)
    return call_with_any_types(q, k, v, g, beta, out_like=v, **options)


def chunk_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cp_context: object = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    **kwargs: Any,
) -> Any:
    """GDN-2. Returns (output, final state), and the chunks' states if asked."""
    require_rank(g, "g", _PER_KEY_CHANNEL)
    require_rank(b, "b", _PER_KEY_CHANNEL)
    options = _options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    if use_gate_in_kernel:
        options |= gate_options(g, A_log, dt_bias, lower_bound)
    return run_chunked(
        (q, k, v, g, b, w),
        options,
        cp_context=cp_context,
        chunk_size=chunk_size,
        return_intermediate_states=return_intermediate_states,
    )


def fused_recurrent_gdn2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """GDN-2. Returns (output, final state)."""
    require_rank(g, "g", _PER_KEY_CHANNEL)
    require_rank(b, "b", _PER_KEY_CHANNEL)
    options = _options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    if use_gate_in_kernel:
        options |= gate_options(g, A_log, dt_bias, lower_bound)
    return call_with_any_types(q, k, v, g, b, w, out_like=v, **options)


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    chunk_size: int = 64,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """DeltaNet. Returns (output, final state)."""
    require_rank(beta, "beta", _PER_HEAD)
    options = _options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    options["state_layout"] = state_layout(False, kwargs)
    return call_with_any_types(q, k, v, None, beta, out_like=q, **options)


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """DeltaNet. Returns (output, final state)."""
    require_rank(beta, "beta", _PER_HEAD)
    options = _options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    return call_with_any_types(q, k, v, None, beta, out_like=v, **options)
