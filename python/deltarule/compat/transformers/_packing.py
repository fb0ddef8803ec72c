"""Keeps apart, within one layer, the documents that are packed into a row."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from deltarule.compat.transformers._boundaries import document_of_each_token, find_offsets
from deltarule.compat.transformers._code import Function

# The model's hook finds the offsets once, and its keywords carry them to every layer.
OFFSETS = "deltarule_offsets"
BOUNDARIES = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")
KEYWORDS = frozenset((OFFSETS, *BOUNDARIES))

# transformers' convolution helpers, and which argument is the input [B, C, T].
CONVOLUTIONS = {"causal_conv1d_fn": 0, "causal_conv1d_forward": 1}


def pop_offsets(call: dict[str, Any]) -> Tensor | None:
    """Takes the boundaries out of a layer's arguments. None is one document in each row."""
    boundaries = {name: call.pop(name, None) for name in BOUNDARIES}
    if OFFSETS in call:
        return call.pop(OFFSETS)  # type: ignore[no-any-return]
    if all(value is None for value in boundaries.values()):
        return None
    offsets = find_offsets(call["hidden_states"], **boundaries)
    if offsets is not None and has_cache(call):
        raise cache_error()
    return offsets


def has_cache(call: dict[str, Any]) -> bool:
    return any(isinstance(value, Cache) for value in call.values())


def cache_error() -> ValueError:
    return ValueError(
        "use_cache: expected False, and no cache, with packed documents: a cache holds one "
        "sequence for each row"
    )


def per_token(call: dict[str, Any], inputs: Tensor) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in call.items()
        if isinstance(value, Tensor) and value.ndim > 1 and value.shape[:2] == inputs.shape[:2]
    }


def in_one_row(call: dict[str, Any]) -> dict[str, Any]:
    tensors = per_token(call, call["hidden_states"])
    return {**call, **{name: x.flatten(0, 1)[None] for name, x in tensors.items()}}


def run_one_by_one(forward: Function, call: dict[str, Any], offsets: Tensor) -> Tensor:
    tensors = per_token(call, call["hidden_states"])
    outputs = [
        forward(**call | {name: x[:, begin:end] for name, x in tensors.items()})
        for begin, end in itertools.pairwise(offsets.tolist())
    ]
    return torch.cat(outputs, dim=1)


def keeping_documents_apart(name: str, convolve: Function) -> Function:
    """A convolution helper that, given offsets, sees zeros before each document."""
    index = CONVOLUTIONS[name]

    def convolve_apart(*args: Any, deltarule_offsets: Tensor | None = None, **kwargs: Any) -> Any:
        if deltarule_offsets is None:
            return convolve(*args, **kwargs)
        x = args[index].transpose(1, 2)
        weight = args[0].weight if index else kwargs["weight"] if len(args) == 1 else args[1]
        gap = (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
        tokens = torch.arange(x.shape[1], device=x.device)
        places = tokens + gap * document_of_each_token(deltarule_offsets, tokens)
        spaced = x.new_zeros(1, x.shape[1] + gap * deltarule_offsets.shape[0], x.shape[2])
        spaced = spaced.index_copy(1, places, x).transpose(1, 2)
        out = convolve(*args[:index], spaced, *args[index + 1 :], **kwargs)
        return out.transpose(1, 2).index_select(1, places).transpose(1, 2)

    return convolve_apart
