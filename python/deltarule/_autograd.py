"""Calls that PyTorch takes part in: under autograd, autocast or `torch.compile`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from deltarule import _arrays, _eager, _gradients, _native, _ops
from deltarule._options import (
    DIFFERENTIABLE,
    FORWARD_ONLY,
    INDICES,
    INPUTS,
    KEYWORDS,
    MAX_CONV_WIDTH,
    SCALARS,
    SETTINGS,
    TENSORS,
    WRITTEN,
)
from deltarule._transforms import Transformed

_PURE = frozenset((*TENSORS, *SETTINGS, "output_final_state"))


def _is_recorded(q: object) -> bool:
    """Tracers, dispatch modes (fake tensors among them) and meta tensors take only operators."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or getattr(q, "is_meta", False)
    )


def is_involved(inputs: _eager.Inputs, options: dict[str, Any]) -> bool:
    """Whether a call must come here."""
    return (
        _is_recorded(inputs[0])
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or (torch.is_grad_enabled() and _native.any_requires_grad(Tensor, inputs, options))
    )


def call(inputs: _eager.Inputs, options: dict[str, Any]) -> tuple[Any, Any]:
    """`gated_delta_rule`."""
    if not isinstance(inputs[0], Tensor):
        return _eager.forward(inputs, options)
    given = given_arguments(inputs, options)
    records = _arrays.needs_gradient(*given.values())
    compiling = _is_recorded(inputs[0])
    if records:
        refuse_all_but(given, () if compiling else FORWARD_ONLY)
        check_trained_layer(given)
    transformed = not compiling and torch._C._are_functorch_transforms_active()
    if not compiling and not transformed and inputs[0].is_cuda:
        _check_lists(given, options)
    is_pure = "conv_state" not in given and all(name in _PURE for name in given)
    if records or (is_pure and (compiling or transformed)):
        return _differentiable_call(given, records, compiling, transformed)
    q, k, v, g, beta, w = [given.pop(name, None) for name in INPUTS]
    return (_record_writes if compiling else _eager.forward)((q, k, v, g, beta, w), given)


def _differentiable_call(
    given: dict[str, Any], records: bool, compiling: bool, transformed: bool
) -> tuple[Any, Any]:
    wants_state = bool(given.get("output_final_state"))
    history = given.get("conv_state") if wants_state else None
    if history is not None:  # it is overwritten below, and the backward needs it
        given = given | {"conv_state": history.clone()}
    tensors = [given.get(name) for name in TENSORS]
    if compiling:
        results = _ops.forward(*tensors, wants_state, saves=records, **settings_of(given))
    else:
        extras = {name: given[name] for name in FORWARD_ONLY if name in given}
        function: Any = Transformed if transformed else _Differentiable
        results = function.apply(settings_of(given), extras | {"saves": records}, *tensors)
    out, state, next_history = results[:3]
    if history is not None:
        history.copy_(next_history)
    return out, state if wants_state else None


def check_trained_layer(given: dict[str, Any]) -> None:
    """Refuses before the forward what would otherwise fail after it."""
    history = given.get("conv_state")
    if history is None:
        return
    if history.ndim != 3 or history.shape[-1] > MAX_CONV_WIDTH:
        raise ValueError(
            f"conv_state: expected shape [N, C, L] with L at most {MAX_CONV_WIDTH} in a call that "
            f"needs a gradient, got {list(history.shape)}"
        )
    if given.get("output_final_state") and history.requires_grad and history.is_leaf:
        raise ValueError(
            "conv_state: expected a tensor that the call can overwrite, got a leaf that needs a "
            "gradient (pass its clone)"
        )


def given_arguments(inputs: _eager.Inputs, options: dict[str, Any]) -> dict[str, Any]:
    """Every argument that is not None, after autocast, with lists of indices as tensors."""
    given = {}
    for name, value in (*zip(INPUTS, inputs, strict=True), *options.items()):
        if name not in KEYWORDS and name not in INPUTS:
            raise TypeError(f"unexpected keyword argument '{name}'")
        if isinstance(value, (list, tuple)) and name in INDICES:
            given[name] = _as_indices(value, name, inputs[0])
        elif value is not None and not (name == "single_decay" and value is False):
            given[name] = value
    if forward_ad._current_level >= 0:
        _refuse_tangents(given)
    return given if "out" in given else given | _autocast(given)


def settings_of(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in SETTINGS if name in given}


def refuse_all_but(given: dict[str, Any], also: tuple[str, ...]) -> None:
    """Refuses what has no gradient, and what is not a tensor but should be."""
    for name, value in given.items():
        if name not in _PURE and name not in also:
            raise ValueError(
                f"{name}: expected None in a call that needs a gradient, since it has none "
                "(outside training, use torch.no_grad())"
            )
        if name in TENSORS and not isinstance(value, Tensor):
            raise TypeError(f"{name}: expected a torch.Tensor, got {type(value).__name__}")
        if name in SETTINGS and _arrays.needs_gradient(value):
            raise ValueError(f"{name}: expected a number, got a tensor that needs a gradient")


def _check_lists(given: dict[str, Any], options: dict[str, Any]) -> None:
    """Bad indices in a list are refused at once, though the call gets a tensor in its place."""
    lists = {name: x for name, x in options.items() if isinstance(x, (list, tuple))}
    if lists:
        keywords = given | lists
        q, k, v, g, beta, w = [keywords.pop(name, None) for name in INPUTS]
        _eager.plan((q, k, v, g, beta, w), keywords)


def _as_indices(values: Any, name: str, like: Tensor) -> Any:
    if torch.compiler.is_compiling():
        return torch.tensor(values, device=like.device)
    return _arrays.indices(values, name, like)


def _refuse_tangents(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise NotImplementedError(f"{name}: deltarule has no forward-mode derivatives")


def _autocast(given: dict[str, Any]) -> dict[str, Tensor]:
    """q, k and v take autocast's type, as in attention. Gates are never narrowed."""
    device = given["q"].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return {}
    dtype = torch.get_autocast_dtype(device)
    casts = {}
    for name in (*INPUTS, "norm_gate"):
        tensor = given.get(name)
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.itemsize == 8:
            continue
        if tensor.dtype != dtype:
            casts[name] = tensor.to(dtype if name in ("q", "k", "v") else torch.float32)
    return casts


def _record_writes(inputs: _eager.Inputs, options: dict[str, Any]) -> tuple[Any, Any]:
    """Under `torch.compile`, a call that writes into the caller's tensors."""
    results = _eager.allocate_results(inputs, options)
    scalars = {name: options.pop(name) for name in SCALARS if name in options}
    read = {name: x for name, x in zip(INPUTS, inputs, strict=True) if x is not None} | options
    if not all(isinstance(value, Tensor) for value in read.values()):
        return torch.compiler.disable(_eager.forward)(inputs, options | scalars)  # type: ignore
    written = {}
    for name in WRITTEN:
        if name in read:  # an operator may not be given one tensor to both read and write
            tensor = read[name]
            keywords = [keyword for keyword, other in read.items() if other is tensor]
            written["=".join(keywords)] = tensor
            read = {keyword: other for keyword, other in read.items() if keyword not in keywords}
    names = " ".join([*read, *written])
    _ops.forward_into(list(read.values()), list(written.values()), names, **scalars)
    return results


class _Differentiable(torch.autograd.Function):
    """Eager calls go round the dispatcher. No state is kept for the backward."""

    @staticmethod
    def forward(ctx: Any, settings: dict[str, Any], extras: dict[str, Any], *tensors: Any) -> Any:
        ctx.settings = _gradients.backward_settings(settings, extras)
        ctx.set_materialize_grads(False)
        *results, saved = _gradients.forward(tensors, settings | extras)
        ctx.save_for_backward(saved, *tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> Any:
        saved, *tensors = ctx.saved_tensors
        wanted = ctx.needs_input_grad[2 : 2 + len(DIFFERENTIABLE)]
        # With create_graph=True, the operator leaves a node that refuses to be differentiated.
        if torch.is_grad_enabled() or torch.compiler.is_compiling():
            settings = settings_of(ctx.settings)
            gradients = _ops.recorded_backward(tensors, settings, d_results, wanted, saved)
        else:
            gradients = _gradients.allocate_eager_gradients(tensors, wanted)
            _gradients.backward(tensors, ctx.settings, d_results, gradients, saved)
        return None, None, *gradients, None
