"""Maps flash-linear-attention's keywords onto the one call."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from deltarule import _eager
from deltarule.compat._casts import call_with_any_types
from deltarule.compat._chunk_states import chunk_checkpoints


def refuse(name: str, expected: str, got: str) -> ValueError:
    return ValueError(f"{name}: expected {expected}, got {got}")


def require_rank(tensor: Tensor | None, name: str, axes: str) -> None:
    """Our call picks the variant from the gates' ranks; FLA's functions each stand for one."""
    if tensor is not None and tensor.ndim != axes.count(",") + 1:
        raise refuse(name, f"shape {axes}", str(list(tensor.shape)))


def gate_options(
    g: Tensor | None, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> dict[str, Any]:
    """The options for `use_gate_in_kernel=True`."""
    if g is None:
        raise refuse("g", "the raw gate with use_gate_in_kernel=True", "None")
    if a_log is None and lower_bound is None:
        raise refuse("A_log", "a tensor with use_gate_in_kernel=True", "None")
    if dt_bias is not None and dt_bias.numel() == g.shape[2:].numel():
        dt_bias = dt_bias.reshape(g.shape[2:])
    return {
        "gate_activation": "softplus" if lower_bound is None else "bounded",
        "gate_lower_bound": lower_bound,
        "a_log": None if a_log is None else a_log.flatten(),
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


def run_chunked(
    inputs: _eager.Inputs,
    options: dict[str, Any],
    *,
    cp_context: object,
    chunk_size: int,
    return_intermediate_states: bool,
    use_graph: bool = False,
) -> Any:
    """The common end of the `chunk_` functions."""
    if cp_context is not None:
        raise refuse("cp_context", "None (deltarule has its own context parallelism)", "a context")
    if not return_intermediate_states:
        return call_with_any_types(*inputs, out_like=inputs[0], **options)
    if use_graph:
        raise refuse("return_intermediate_states", "False with use_graph=True", "True")
    if chunk_size < 1:
        raise refuse("chunk_size", "a positive number", str(chunk_size))
    return _with_chunk_states(inputs, options, chunk_size)


def _with_chunk_states(
    inputs: _eager.Inputs, options: dict[str, Any], chunk_size: int
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Also returns the state that enters each chunk."""
    q, k, v, *_ = inputs
    shape, starts = _eager.state_shape(q, v, options), options["initial_state"]
    if starts is not None and starts.shape != shape:
        raise refuse("initial_state", f"shape {list(shape)}", str(list(starts.shape)))
    starts = q.new_zeros(shape, dtype=torch.float32) if starts is None else starts.float()
    states, checkpoints = chunk_checkpoints(q, options["cu_seqlens"], starts, chunk_size)
    out, final_state = call_with_any_types(*inputs, out_like=q, **options | checkpoints)
    return out, final_state, states.to(k.dtype).unflatten(0, (len(q), -1))
