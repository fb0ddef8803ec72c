"""Hooks on the stack of decoder blocks, which keep packed documents apart in the whole model.

transformers' attention goes by `position_ids`, and only where there is no mask and no cache. Its
linear-attention layers never see `position_ids`. The hooks tell both kinds of layer of the
documents, however the caller marked them. A model that is not known to heed that gets each document
in a row of its own.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from deltarule.compat.transformers import _known, _layer, _packing
from deltarule.compat.transformers._boundaries import document_of_each_token, find_offsets

Call = dict[str, Any]

_HOOK = "deltarule"  # numbered keys can collide in the process that loads a pickle
_PLACES = "deltarule_places"  # [B, T]: where each token went, for the hook after the call
_FLASH_KEYWORDS = ("cu_seq_lens_k", "max_length_q", "max_length_k")


def add_hooks(model: nn.Module, layers: dict[str, nn.Module]) -> None:
    stacks: dict[Any, list[nn.Module]] = {}
    for name, layer in layers.items():
        if not _layer.is_from_fla(layer) and (stack := _stack_of(model, name)) is not None:
            stacks.setdefault(stack, []).append(layer)
    for stack, its_layers in stacks.items():
        before = _SeparateDocuments(_positional_names(stack), tuple(its_layers))
        for hooks, hook in zip(_hooks_of(stack), (before, True, _repack, True), strict=True):
            hooks[_HOOK] = hook


def remove_hooks(model: nn.Module) -> None:
    for module in model.modules():
        for hooks in _hooks_of(module):
            hooks.pop(_HOOK, None)


def _hooks_of(module: nn.Module) -> tuple[dict[Any, Any], ...]:
    return (
        module._forward_pre_hooks,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks,
        module._forward_hooks_with_kwargs,
    )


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


@dataclass(frozen=True)
class _SeparateDocuments:
    names: tuple[str, ...]  # of the stack's positional parameters
    layers: tuple[nn.Module, ...]

    def __call__(self, stack: Any, args: tuple[Any, ...], kwargs: Call) -> Any:
        call = dict(zip(self.names, args, strict=False), **kwargs)
        inputs = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
        if inputs is None or len(call) != len(args) + len(kwargs):  # for the model to refuse
            return None
        boundaries = {name: call.get(name) for name in _packing.BOUNDARIES}
        positions, mask = _text_positions(call.get("position_ids")), call.get("attention_mask")
        is_marked = any(value is not None for value in boundaries.values())
        if not is_marked and (positions is None or not _positions_may_mark(stack, call)):
            return None
        padding = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        offsets = find_offsets(inputs, **boundaries, position_ids=positions, attention_mask=padding)
        call[_packing.OFFSETS] = offsets
        if offsets is None:
            return (), call
        if call.get("use_cache") or _packing.has_cache(call):
            raise _packing.cache_error()
        call["use_cache"] = False
        if padding is not None:  # it is at the rows' ends, where no token sees it
            call["attention_mask"] = None
        tokens = torch.arange(inputs.shape[0] * inputs.shape[1], device=inputs.device)
        documents = document_of_each_token(offsets, tokens).view(inputs.shape[:2])
        steps = tokens.view_as(documents) - offsets[documents]
        if call.get("position_ids") is None:
            call["position_ids"] = positions = steps
        if positions is not None and self._heeds_boundaries(stack):
            return (), call
        return (), _one_row_each(call, documents, steps)

    def _heeds_boundaries(self, stack: Any) -> bool:
        is_listed = stack.config.model_type in _known.PACKING_MODELS
        return is_listed and all(_layer.is_recognised(layer) for layer in self.layers)


def _text_positions(positions: Tensor | None) -> Tensor | None:
    """A multimodal model's are three rotary axes, perhaps after the text's own positions."""
    if positions is None or positions.ndim == 2:
        return positions
    return positions[0] if len(positions) == 4 else None


def _positions_may_mark(stack: Any, call: Call) -> bool:
    if call.get("attention_mask") is not None or _packing.has_cache(call):
        return False
    if not torch.compiler.is_compiling():
        return True
    # A graph cannot return a cache for some positions and none for others.
    use_cache = call.get("use_cache")
    return not (stack.config.use_cache and not stack.training if use_cache is None else use_cache)


def _one_row_each(call: Call, documents: Tensor, steps: Tensor) -> Call:
    """The same call as a right-padded batch. Token [b, t] is `steps[b, t]` into its document."""
    for name in ("attention_mask", "output_attentions"):
        if call.get(name) is not None and call[name] is not False:
            raise ValueError(f"{name}: expected None with packed documents, for this model")
    count, length = int(documents[-1, -1]) + 1, int(steps.max()) + 1
    places = documents * length + steps

    def spread(x: Tensor) -> Tensor:
        rows = x.new_zeros(count * length, *x.shape[2:])
        rows = rows.index_copy(0, places.flatten().to(x.device), x.flatten(0, 1))
        return rows.view(count, length, *x.shape[2:])

    dropped = (*_packing.KEYWORDS, *_FLASH_KEYWORDS, "position_ids")
    kept = {name: value for name, value in call.items() if name not in dropped}
    kept.update({name: spread(x) for name, x in _packing.per_token(kept, places).items()})
    positions = call["position_ids"]
    positions = positions.expand(*positions.shape[:-2], *places.shape).movedim((-2, -1), (0, 1))
    kept["position_ids"] = spread(positions).movedim((0, 1), (-2, -1))
    kept["attention_mask"] = spread(torch.ones_like(places))
    kept[_PLACES] = places
    return kept


def _repack(stack: nn.Module, args: tuple[Any, ...], call: Call, outputs: Any) -> Any:
    """Undoes `_one_row_each` in the hidden states [N, L, ...] and the routers' logits [N L, E]."""
    if _PLACES not in call:
        return None
    places, rows = call[_PLACES], call["attention_mask"]

    def gather(x: Tensor) -> Tensor:
        if x.ndim > 2 and x.shape[:2] == rows.shape:
            return x.flatten(0, 1)[places.to(x.device)]
        if x.ndim == 2 and len(x) == rows.numel():
            return x[places.flatten().to(x.device)]
        return x

    return tree_map_only(Tensor, gather, outputs)
