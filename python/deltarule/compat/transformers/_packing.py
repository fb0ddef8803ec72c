"""Keeps apart the documents that are packed into a row."""

from __future__ import annotations

import inspect
import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from deltarule.compat.transformers._boundaries import document_of_each_token, find_offsets
from deltarule.compat.transformers._code import Function

# The model's hook finds the offsets once, and its keywords carry them to every layer.
_OFFSETS = "deltarule_offsets"
_BOUNDARIES = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")
KEYWORDS = frozenset((_OFFSETS, *_BOUNDARIES))

# transformers' convolution helpers, and which argument is the input [B, C, T].
CONVOLUTIONS = {"causal_conv1d_fn": 0, "causal_conv1d_forward": 1}

_HOOK = "deltarule"  # numbered keys can collide in the process that loads a pickle


def pop_offsets(call: dict[str, Any]) -> Tensor | None:
    """Takes the boundaries out of a layer's arguments. None is one document in each row."""
    boundaries = {name: call.pop(name, None) for name in _BOUNDARIES}
    if _OFFSETS in call:
        return call.pop(_OFFSETS)  # type: ignore[no-any-return]
    if all(value is None for value in boundaries.values()):
        return None
    offsets = find_offsets(call["hidden_states"], **boundaries)
    if offsets is not None and _wants_cache(call):
        raise _cache_error()
    return offsets


def _wants_cache(call: dict[str, Any]) -> bool:
    return any(isinstance(value, Cache) for value in call.values())


def _cache_error() -> ValueError:
    return ValueError(
        "use_cache: expected False, and no cache, with packed documents: a cache holds one "
        "sequence for each row"
    )


def _per_token(call: dict[str, Any]) -> dict[str, Tensor]:
    shape = call["hidden_states"].shape[:2]
    return {
        name: value
        for name, value in call.items()
        if isinstance(value, Tensor) and value.ndim > 1 and value.shape[:2] == shape
    }


def in_one_row(call: dict[str, Any]) -> dict[str, Any]:
    return {**call, **{name: x.flatten(0, 1)[None] for name, x in _per_token(call).items()}}


def run_one_by_one(forward: Function, call: dict[str, Any], offsets: Tensor) -> Tensor:
    tensors = _per_token(call)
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


@dataclass(frozen=True)
class _ModelHook:
    """Tells both kinds of layer of the documents, however the caller marked them.

    transformers' attention goes by `position_ids`, and only where there is no mask and no cache.
    Its linear-attention layers never see `position_ids`.
    """

    names: tuple[str, ...]  # of the model's positional parameters
    refusal: str  # why this model cannot keep documents apart, or ""

    def __call__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = dict(zip(self.names, args, strict=False), **kwargs)
        if len(call) != len(args) + len(kwargs):
            return None
        boundaries = {name: call.get(name) for name in _BOUNDARIES}
        positions, mask, use_cache = map(call.get, ("position_ids", "attention_mask", "use_cache"))
        inputs = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
        is_marked = any(value is not None for value in boundaries.values())
        if inputs is None or not (is_marked or _positions_may_mark(model, call)):
            return None
        is_padding = isinstance(mask, Tensor) and mask.ndim == 2
        offsets = find_offsets(
            inputs,
            **boundaries,
            position_ids=positions,
            attention_mask=mask if is_padding else None,
            refusal=self.refusal,
        )
        call[_OFFSETS] = offsets
        if offsets is None:
            return (), call
        if use_cache or _wants_cache(call):
            raise _cache_error()
        call["use_cache"] = False
        if is_padding:  # it is at the rows' ends, where no token sees it
            call["attention_mask"] = None
        if positions is None:
            tokens = torch.arange(inputs.shape[0] * inputs.shape[1], device=inputs.device)
            starts = offsets[document_of_each_token(offsets, tokens)]
            call["position_ids"] = (tokens - starts).view(inputs.shape[:2])
        return (), call


def _positions_may_mark(model: Any, call: dict[str, Any]) -> bool:
    positions, use_cache = call.get("position_ids"), call.get("use_cache")
    if use_cache is None:
        use_cache = model.config.use_cache and not model.training
    return (
        not use_cache
        and positions is not None
        and positions.ndim == 2
        and call.get("attention_mask") is None
        and not _wants_cache(call)
    )


def add_hooks(model: nn.Module, layers: dict[str, nn.Module]) -> None:
    """Hooks each stack of decoder blocks that holds one of the layers."""
    ours = {part for layer in layers.values() for part in layer.modules()}
    for stack in {_stack_of(model, name) for name in layers}:
        if stack is None:
            continue
        others = [
            name
            for name, module in stack.named_modules()
            if isinstance(module, nn.Conv1d) and module not in ours
        ]
        refusal = f"its {others[0]} would mix them" if others else ""
        hook = _ModelHook(_positional_names(stack), refusal)
        stack._forward_pre_hooks[_HOOK] = hook  # type: ignore[index]
        stack._forward_pre_hooks_with_kwargs[_HOOK] = True  # type: ignore[index]


def remove_hooks(model: nn.Module) -> None:
    for module in model.modules():
        module._forward_pre_hooks.pop(_HOOK, None)  # type: ignore[call-overload]
        module._forward_pre_hooks_with_kwargs.pop(_HOOK, None)  # type: ignore[call-overload]


def _stack_of(model: nn.Module, name: str) -> nn.Module | None:
    """The nearest module around the named layer that makes the attention masks."""
    while name:
        name = name.rpartition(".")[0]
        module = model.get_submodule(name)
        if {"inputs_embeds", "position_ids", "attention_mask"} <= set(_positional_names(module)):
            return module
    return None


def _positional_names(module: nn.Module) -> tuple[str, ...]:
    parameters = inspect.signature(type(module).forward).parameters.values()
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)[1:]
