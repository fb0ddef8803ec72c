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

from deltarule import _steps
from deltarule.compat._casts import as_float32
from deltarule.compat._checks import require_rank
from deltarule.compat._errors import refuse
from deltarule.compat._fla_backend import register_backend
from deltarule.compat._fla_call import (
    beta_activation,
    common_options,
    gate_options,
    run,
    run_chunked,
    state_layout,
)
from deltarule.compat._fla_gates import fused_gdn_gate, fused_kda_gate

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_product",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gdn2",
    "chunk_kda",
    "fused_chunk_delta_rule",
    "fused_gdn_gate",
    "fused_kda_gate",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gdn2",
    "fused_recurrent_kda",
    "register",
]

_PER_HEAD = "[B, T, HV]"
_PER_KEY_CHANNEL = "[B, T, HV, K]"


def register() -> None:
    """Makes FLA's own `chunk_gated_delta_rule` and `chunk_kda`, and so its layers, run ours.

    Its registry of back ends covers no other of these functions. A call that ours do not take stays
    with FLA, as does one with `cp_context`, and every call while the environment has
    `FLA_DELTARULE=0`.
    """
    register_backend(chunk_gated_delta_rule, chunk_kda)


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
    options = common_options(
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
        cu_seqlens_cpu,
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    options["beta_activation"] = beta_activation(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options |= gate_options(use_gate_in_kernel, g, A_log, dt_bias)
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
    options = common_options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    options["beta_activation"] = beta_activation(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options |= gate_options(use_gate_in_kernel, g, A_log, dt_bias)
    if gk is not None:
        if use_gate_in_kernel:
            raise refuse("gk", "None with use_gate_in_kernel=True", "a tensor")
        if g is not None and g.shape != gk.shape[:3]:
            raise refuse("g", f"shape {list(gk.shape[:3])} beside gk", str(list(g.shape)))
        wide = as_float32(gk, "gk")
        g = wide if g is None else wide + as_float32(g, "g")[..., None]
    if beta is None and use_beta_sigmoid_in_kernel:
        beta = v.new_ones(v.shape[:3])
    return run((q, k, v, g, beta, None), options, v)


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
    options = common_options(
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
        cu_seqlens_cpu,
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    options["beta_activation"] = beta_activation(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options |= gate_options(use_gate_in_kernel, g, A_log, dt_bias, lower_bound, safe_gate)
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
    options = common_options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    options["beta_activation"] = beta_activation(use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options |= gate_options(use_gate_in_kernel, g, A_log, dt_bias, lower_bound)
    return run((q, k, v, g, beta, None), options, v)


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
    options = common_options(
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
        cu_seqlens_cpu,
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    options |= gate_options(use_gate_in_kernel, g, A_log, dt_bias, lower_bound, safe_gate)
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
    options = common_options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    options["state_layout"] = state_layout(state_v_first, kwargs)
    options |= gate_options(use_gate_in_kernel, g, A_log, dt_bias, lower_bound)
    return run((q, k, v, g, b, w), options, v)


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
    options = common_options(
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
        cu_seqlens_cpu,
    )
    options["state_layout"] = state_layout(False, kwargs)
    return run((q, k, v, None, beta, None), options, q)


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
    options = common_options(
        scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    return run((q, k, v, None, beta, None), options, v)


def chunk_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaProduct, for decode too. Returns (output, final state)."""
    options = common_options(
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
        cu_seqlens_cpu,
    )
    if cp_context is not None:  # its offsets count instead
        options["cu_seqlens"] = None
    inputs = _steps.as_steps((q, k, v, g, beta), num_householder, options)
    out, state = run_chunked(inputs, options, cp_context=cp_context, steps=num_householder)
    return _steps.last_steps(out, num_householder), state


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule
fused_chunk_delta_rule = chunk_delta_rule  # FLA's own only raises, and says to call that one
