"""Maps flash-linear-attention's keywords onto the one call."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from deltarule.compat._casts import Inputs, call_with_any_types
from deltarule.compat._checks import require_batch, sequence_count
from deltarule.compat._chunk_states import Chunks, by_batch
from deltarule.compat._errors import refuse, refuse_given, refuse_type

_NAMES = {
    "a_log": "A_log",
    "gate_lower_bound": "lower_bound",
    "l2_norm": "use_qk_l2norm_in_kernel",
    "checkpoints": "return_intermediate_states",
}
_GDN2_NAMES = _NAMES | {"beta": "b"}


def common_options(
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    l2_norm: bool,
    cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None = None,
) -> dict[str, Any]:
    if cu_seqlens is None:
        refuse_given("without cu_seqlens", cu_seqlens_cpu=cu_seqlens_cpu)
    return {
        "scale": scale,
        "initial_state": initial_state,
        "output_final_state": output_final_state,
        "l2_norm": l2_norm,
        "cu_seqlens": cu_seqlens,
    }


def gate_options(
    in_kernel: bool,
    g: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None = None,
    safe_gate: bool = False,
) -> dict[str, Any]:
    """With `safe_gate`, a `lower_bound` beside an activated `g` only states that gate's range."""
    if not in_kernel:
        bound = None if safe_gate else lower_bound
        reason = "without use_gate_in_kernel=True"
        refuse_given(reason, A_log=a_log, dt_bias=dt_bias, lower_bound=bound)
        return {}
    if g is None:
        raise refuse("g", "the raw gate with use_gate_in_kernel=True", "None")
    if safe_gate and lower_bound is None:
        raise refuse("lower_bound", "a number with safe_gate and use_gate_in_kernel", "None")
    if a_log is None and lower_bound is None:
        raise refuse("A_log", "a tensor with use_gate_in_kernel=True", "None")
    if isinstance(dt_bias, Tensor) and dt_bias.numel() == g.shape[2:].numel():
        dt_bias = dt_bias.reshape(g.shape[2:])
    return {
        "gate_activation": "softplus" if lower_bound is None else "bounded",
        "gate_lower_bound": lower_bound,
        "a_log": a_log.flatten() if isinstance(a_log, Tensor) else a_log,
        "dt_bias": dt_bias,
    }


def beta_activation(use_sigmoid: bool, allow_neg_eigval: bool) -> str:
    if not use_sigmoid and allow_neg_eigval:
        raise refuse("allow_neg_eigval", "False without use_beta_sigmoid_in_kernel", "True")
    return "double_sigmoid" if allow_neg_eigval else "sigmoid" if use_sigmoid else "identity"


def state_layout(state_v_first: bool, kwargs: dict[str, Any]) -> str:
    """Takes what is left of a function's keywords, and refuses those that we do not know."""
    if kwargs.pop("head_first", False):
        raise refuse("head_first", "False, with inputs of shape [B, T, H, ...]", "True")
    if "transpose_state_layout" in kwargs:
        if state_v_first:
            raise ValueError("transpose_state_layout: cannot be passed with state_v_first")
        message = "`transpose_state_layout` is deprecated: use `state_v_first`"
        warnings.warn(message, DeprecationWarning, stacklevel=3)
        state_v_first = kwargs.pop("transpose_state_layout")
    if kwargs:
        raise TypeError(f"unexpected keyword argument '{next(iter(kwargs))}'")
    return "vk" if state_v_first else "kv"


def _names(inputs: Inputs) -> dict[str, str]:
    return _NAMES if inputs[5] is None else _GDN2_NAMES


def run(inputs: Inputs, options: dict[str, Any], out_like: Tensor) -> tuple[Tensor, Tensor | None]:
    return call_with_any_types(*inputs, out_like=out_like, names=_names(inputs), **options)


def run_chunked(
    inputs: Inputs,
    options: dict[str, Any],
    *,
    cp_context: object,
    chunk_size: int = 64,
    return_intermediate_states: bool = False,
    use_graph: bool = False,
    steps: int = 1,
) -> Any:
    """The common end of the `chunk_` functions. A token is `steps` rows."""
    if cp_context is not None:
        if return_intermediate_states or use_graph:
            name = "use_graph" if use_graph else "return_intermediate_states"
            raise refuse(name, "False with cp_context", "True")
        # Importing it loads PyTorch's compiler, which takes seconds.
        from deltarule.compat._fla_context import run_across_ranks

        return run_across_ranks(inputs, options, cp_context, _names(inputs), steps), None
    if not return_intermediate_states:
        return run(inputs, options, inputs[0])
    if use_graph:
        raise refuse("return_intermediate_states", "False with use_graph=True", "True")
    if chunk_size < 1:
        raise refuse("chunk_size", "a positive number", str(chunk_size))
    return _with_chunk_states(inputs, options, chunk_size)


def _with_chunk_states(
    inputs: Inputs, options: dict[str, Any], chunk_size: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Also returns the state that enters each chunk."""
    q, k, v, *_ = inputs
    require_batch(q, v)
    dims = (v.shape[3], q.shape[3]) if options["state_layout"] == "vk" else (q.shape[3], v.shape[3])
    shape = [sequence_count(q, options["cu_seqlens"]), v.shape[2], *dims]
    starts = options["initial_state"]
    if starts is None:
        starts = q.new_zeros(shape, dtype=torch.float32)
    elif not isinstance(starts, Tensor):
        raise refuse_type("initial_state", "a torch.Tensor", starts)
    elif list(starts.shape) != shape or starts.device != q.device:
        got = f"{list(starts.shape)} on {starts.device}"
        raise refuse("initial_state", f"shape {shape} on {q.device}", got)
    chunks = Chunks(q, options["cu_seqlens"], chunk_size)
    states, checkpoints = chunks.checkpoints(torch.arange(chunks.count(), device=q.device), starts)
    return *run(inputs, options | checkpoints, q), by_batch(states, k)
