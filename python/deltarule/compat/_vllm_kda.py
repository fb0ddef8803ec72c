"""vLLM's KDA functions.

It has three sets of them under the same names: one that Bailing calls, Kimi Linear's and
GLM-5-Next's. Each function here takes the keywords of all three, and positional arguments in the
order of the first.
"""

from __future__ import annotations

from types import EllipsisType
from typing import Any

from torch import Tensor

from deltarule.compat import _engines, _vllm_call
from deltarule.compat._checks import require_rank
from deltarule.compat._errors import refuse, refuse_given, refuse_type

_GATE = "[B, T, HV, K]"
_GLM_LOWER_BOUND = -5.0
_PACKED_NAMES = _engines.PACKED_NAMES | {
    "g": "raw_g",
    "beta": "raw_beta",
    "read_slots": "state_indices",
}


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    out: Tensor | None = None,
    sigmoid_beta: bool = False,
    a_log: Tensor | None = None,
    g_bias: Tensor | None = None,
    compute_gate: bool = False,
    lower_bound: float | EllipsisType | None = ...,
    *,
    raw_g: Tensor | None = None,
    raw_beta: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    safe_gate: bool | None = None,
    fuse_gate: bool | None = None,
    uniform_sequence_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Decode or verify, as `fused_sigmoid_gating_delta_rule_update`, with a gate [B, T, HV, K].

    `g` is the log decay, and `beta` the write strength. Kimi Linear passes `raw_g` and `raw_beta`
    in their place. GLM-5-Next marks them as raw with `compute_gate`, whose `lower_bound` is -5 by
    default, and `sigmoid_beta`. `fuse_gate` and `uniform_sequence_length` only steer vLLM's kernel.
    """
    names = dict(_vllm_call.NAMES)
    names["g"], gate = _either("g", g, "raw_g", raw_g)
    names["beta"], beta = _either("beta", beta, "raw_beta", raw_beta)
    names["a_log"], a_log = _either("a_log", a_log, "A_log", A_log)
    names["dt_bias"], bias = _either("g_bias", g_bias, "dt_bias", dt_bias)
    require_rank(gate, names["g"], _GATE, optional=False)
    if isinstance(lower_bound, EllipsisType):
        lower_bound = _GLM_LOWER_BOUND if compute_gate else None
    options: dict[str, Any] = {}
    if compute_gate or raw_g is not None:
        rate_name = names["a_log"] if raw_g is None else "A_log"
        bound = _bound(lower_bound, safe_gate)
        gate, options = _engines.raw_decay(gate, a_log, bias, bound, a_log_name=rate_name)
    else:
        parameters = {names["a_log"]: a_log, names["dt_bias"]: bias}
        refuse_given("without raw_g or compute_gate=True", **parameters)
        _require_safe_gate(lower_bound, safe_gate)
    if sigmoid_beta or raw_beta is not None:
        require_rank(beta, names["beta"], "[B, T, HV]", optional=False)
        options["beta_activation"] = "sigmoid"
    options |= {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel}
    options["out"] = out
    states = initial_state, inplace_final_state, ssm_state_indices, num_accepted_tokens
    return _vllm_call.recurrent((q, k, v, gate, beta), options, names, *states)


def fused_recurrent_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    initial_state: Tensor,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """Bailing's verify: `fused_recurrent_kda` from activated gates, with no norm by default."""
    states = initial_state, inplace_final_state
    slots = cu_seqlens, ssm_state_indices, num_accepted_tokens
    return fused_recurrent_kda(q, k, v, g, beta, scale, *states, use_qk_l2norm_in_kernel, *slots)


def fused_recurrent_kda_packed_decode(
    mixed_qkv: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
    initial_state: Tensor,
    state_indices: Tensor,
    scale: float | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decodes `mixed_qkv` [B, 2 H K + HV V], with the L2 norm, into `out` [1, B, HV, V]."""
    require_rank(out, "out", "[1, B, HV, V]")
    tensors = mixed_qkv, raw_g, raw_beta, A_log, dt_bias, initial_state, state_indices
    result, pool = _engines.packed_decode(
        *tensors,
        per_channel=True,
        lower_bound=lower_bound,
        names=_PACKED_NAMES,
        scale=scale,
        out=None if out is None else out.transpose(0, 1),
        l2_norm=True,
        padding_slot=_vllm_call.NULL_BLOCK,
    )
    return result.transpose(0, 1) if out is None else out, pool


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
    cu_seqlens: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    *,
    safe_gate: bool | None = None,
    lower_bound: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Prefill, as `chunk_gated_delta_rule`, from the log decay `g` [B, T, HV, K]."""
    require_rank(g, "g", _GATE, optional=False)
    _require_safe_gate(lower_bound, safe_gate)
    options = {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel}
    options |= {"initial_state": initial_state, "output_final_state": output_final_state}
    checkpoint = checkpoint_state, checkpoint_offsets
    return _vllm_call.prefill((q, k, v, g, beta), options, _vllm_call.NAMES, *checkpoint)


def chunk_kda_with_fused_gate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    beta: Tensor | None = None,
    A_log: Tensor | None = None,
    g_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    raw_beta: Tensor | None = None,
    safe_gate: bool | None = None,
    out: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda` from the raw gate: through softplus, or a sigmoid times `lower_bound`.

    Kimi Linear passes `raw_beta`, before its sigmoid, in place of `beta`. GLM-5-Next chooses the
    gate with `safe_gate`. `chunk_indices` and `chunk_offsets` are not needed.
    """
    require_rank(raw_g, "raw_g", _GATE, optional=False)
    names = _vllm_call.NAMES | {"g": "raw_g", "dt_bias": "g_bias"}
    names["beta"], beta = _either("beta", beta, "raw_beta", raw_beta)
    if beta is None:
        raise refuse_type("beta", "a torch.Tensor, or raw_beta", beta)
    g, options = _engines.raw_decay(raw_g, A_log, g_bias, _bound(lower_bound, safe_gate))
    if raw_beta is not None:
        options["beta_activation"] = "sigmoid"
    options |= {"scale": scale, "cu_seqlens": cu_seqlens, "l2_norm": use_qk_l2norm_in_kernel}
    options |= {"initial_state": initial_state, "output_final_state": output_final_state}
    options["out"] = out
    checkpoint = checkpoint_state, checkpoint_offsets
    return _vllm_call.prefill((q, k, v, g, beta), options, names, *checkpoint)


def _either(name: str, value: Any, other_name: str, other: Any) -> tuple[str, Any]:
    """The one that is given, of two arguments that stand for the same tensor."""
    if other is None:
        return name, value
    if value is not None:
        raise refuse(other_name, f"None beside {name}", f"a {type(other).__name__}")
    return other_name, other


def _bound(lower_bound: float | None, safe_gate: bool | None) -> float | None:
    """GLM-5-Next always passes a bound, and says with `safe_gate` whether it counts."""
    if safe_gate is None:
        return lower_bound
    return (_GLM_LOWER_BOUND if lower_bound is None else lower_bound) if safe_gate else None


def _require_safe_gate(lower_bound: float | None, safe_gate: bool | None) -> None:
    """Bailing passes both beside the log decay that it made with them.

    A bound alone is from a caller who expects it to be applied.
    """
    if safe_gate is None:
        refuse_given("beside a log decay, unless safe_gate is given", lower_bound=lower_bound)
