"""What a rank's tokens do to a state, S -> M S + N, and to its gradient."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from deltarule import _gradients, _native
from deltarule._options import DIFFERENTIABLE, INPUTS, TENSORS
from deltarule._relay import States

Call = dict[str, Any]  # a tensor or None for each of TENSORS


def ordered(call: Call) -> list[Any]:
    return [call[name] for name in TENSORS]


def _recurrence(call: Call, settings: dict[str, Any], final_state: Tensor) -> tuple[Any, Any]:
    """The arguments of the call without its norm, with an output and a history of its own."""
    given = (call | settings).items()
    options = {name: x for name, x in given if x is not None and not name.startswith("norm_")}
    inputs = tuple(options.pop(name, None) for name in INPUTS)
    if "conv_state" in options:
        options["conv_state"] = options["conv_state"].clone()
    return inputs, options | {
        "out": call["v"].new_empty(call["v"].shape),
        "final_state": final_state,
    }


def final_state(call: Call, settings: dict[str, Any], states: States) -> Tensor:
    """The map of tokens whose initial state is known."""
    constant = states.new()
    _native.forward(*_recurrence(call, settings, constant))
    return constant


@functools.cache  # rows come in powers of two, so there are few
def _constants(
    device: torch.device, types: tuple[torch.dtype, torch.dtype], rows: int, keys: int
) -> tuple[Tensor, Tensor]:
    """Zeros and the identity. A copy from the host is complete before any stream reads it."""
    zeros = torch.zeros(rows, keys, dtype=types[0], device="cpu")
    identity = torch.eye(keys, dtype=types[1], device="cpu")
    return zeros.to(device), identity.to(device)


def _writing_nothing(call: Call, states: States) -> Call:
    """The call from the identity, with K columns of zeros for values. Its final state is M."""
    sequences, heads, keys, _ = states.shape
    rows = call["v"].shape[:3]
    if call["v"].is_cuda and torch.cuda.is_current_stream_capturing():
        zeros, identity = (
            call["v"].new_zeros(sum(rows), keys),
            torch.eye(keys, device=call["v"].device),
        )
    else:
        types = call["v"].dtype, states.dtype
        zeros, identity = _constants(call["v"].device, types, 1 << sum(rows).bit_length(), keys)
    # Their rows overlap, so that they stay in the cache.
    zeros = zeros.as_strided((*rows, keys), (keys, keys, keys, 1))
    changes = {"v": zeros, "w": None if call["w"] is None else zeros}
    changes["initial_state"] = identity.expand(sequences, heads, keys, keys)
    for name, axis in (("conv_weight", 0), ("conv_bias", 0), ("conv_state", 1)):
        if (tensor := call[name]) is not None:
            of_keys = tensor.narrow(axis, 0, 2 * call["q"].shape[2] * keys)
            padding = [0, 0] * (tensor.ndim - 1 - axis) + [0, heads * keys]
            changes[name] = torch.nn.functional.pad(of_keys, padding)
    return call | changes


@functools.cache
def _side_stream(device: int) -> Any:
    return torch.cuda.Stream(device)


def _side_by_side(first: tuple[Any, Any], second: tuple[Any, Any]) -> None:
    """Each is one chain of chunks. Unsplit, as `invariant` keeps them, each fills half a GPU."""
    device = first[0][0].device.index
    half = torch.cuda.get_device_properties(device).multi_processor_count // 2
    sharing = {"invariant": True, "multiprocessors": half}
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.device(device):  # `set_stream` would change it
        torch.cuda.set_stream(side)
        try:
            _native.forward(first[0], first[1] | sharing)
            torch.cuda.set_stream(main)
            _native.forward(second[0], second[1] | sharing)
        finally:
            torch.cuda.set_stream(main)
            main.wait_stream(side)


def whole_map(call: Call, settings: dict[str, Any], states: States) -> tuple[Tensor, Tensor | None]:
    """The map of tokens whose initial state S has yet to come.

    Also, if it is of use, the [B, T, HV, K] by which each token's output reads S.
    """
    _, _, keys, values = states.shape
    both = states.new(values + keys)
    constant, transition = both.split_with_sizes((values, keys), 3)
    # A history counts only beside an initial state.
    start = None if call["conv_state"] is None else torch.zeros_like(constant)
    writing = _recurrence(call | {"initial_state": start}, settings, constant)
    carrying = _recurrence(_writing_nothing(call, states), settings, transition)
    if both.is_cuda:
        _side_by_side(carrying, writing)
    else:
        _native.forward(*carrying)
        _native.forward(*writing)
    # A product in any other type would be too coarse, or could overflow.
    is_useful = call["q"].dtype == torch.bfloat16 and call["norm_gate"] is None
    return both, carrying[1]["out"] if is_useful else None


def own_gradient(
    call: Call, settings: dict[str, Any], reads: Tensor | None, saved: Tensor | None, states: States
) -> Tensor:
    """The initial state's, from this rank's `d_out` and `d_final_state` alone."""
    d_out = call["d_out"]
    if reads is not None and d_out is not None:  # the sequence goes on, so it has no final state
        sequences, heads, keys, values = states.shape
        product = reads.new_empty(sequences * heads, keys, values)  # autocast leaves `out` alone
        factors = reads.permute(0, 2, 3, 1).flatten(0, 1), d_out.transpose(1, 2).flatten(0, 1)
        return torch.bmm(*factors, out=product).view(states.shape).to(states.dtype)
    gradient = states.new()
    only_state = [gradient if name == "initial_state" else None for name in DIFFERENTIABLE]
    d_results = d_out, call["d_final_state"], None
    _gradients.backward(ordered(call), settings, d_results, only_state, saved)
    return gradient
