"""flash-linear-attention's layers, which run their own code with its operators replaced."""

from __future__ import annotations

import inspect
import sys
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from deltarule.compat import fla
from deltarule.compat.transformers import _code, _known
from deltarule.compat.transformers._boundaries import find_offsets
from deltarule.compat.transformers._code import Function

OPERATORS = tuple(name for name in fla.__all__ if name.startswith(("chunk_", "fused_recurrent_")))

# How transformers marks packed documents. FLA's layers take these, and read only `cu_seqlens`.
_MARKS = ("cu_seq_lens_q", "seq_idx", "position_ids")


class Forward:
    """What replaces the body of a layer's forward.

    FLA's operators need a GPU, so `patch` cannot try unknown code on test inputs. It raises.
    """

    family = None
    reason = "FLA's layers keep their own convolution and norm"

    def __init__(self, body: FunctionType, operators: dict[str, Function]) -> None:
        _require(body.__qualname__, body, _known.FLA_LAYERS)
        for name, operator in operators.items():
            if operator is not getattr(fla, name):
                _require_operator(name, operator)
        self.own = _code.with_globals(body, {name: getattr(fla, name) for name in operators})
        self.names = body.__code__.co_varnames[1 : body.__code__.co_argcount]

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("cp_context") is not None:
            raise ValueError("cp_context: expected None, since FLA's layer would ignore it")
        marks = {name: kwargs[name] for name in _MARKS if kwargs.get(name) is not None}
        if marks and kwargs.get("cu_seqlens") is None:
            call = dict(zip(self.names, args, strict=False)) | kwargs
            _refuse_documents(call["hidden_states"], call.get("attention_mask"), marks)
        return self.own(layer, *args, **kwargs)


def _require(name: str, function: Function, known: set[str]) -> None:
    if (found := _code.fingerprint(function)) not in known:
        raise ValueError(f"model: {_known.unrecognised(name, found)}")


def _require_operator(name: str, operator: Function) -> None:
    body = inspect.unwrap(operator)
    _require(name, body, _known.FLA_OPERATORS)
    # A wrapper other than FLA's own may compute something.
    if getattr(sys.modules.get(body.__module__), name, None) is not operator:
        raise ValueError(f"model: its {name} has been wrapped or replaced")


@torch.compiler.disable
def _refuse_documents(x: Tensor, mask: Tensor | None, marks: dict[str, Any]) -> None:
    """Raises where the layer would run packed documents as one."""
    for name, mark in marks.items():
        # As in transformers, positions beside a mask mark nothing: padding restarts them too.
        if name == "position_ids" and (mask is not None or x.shape[1] == 1):
            continue
        if find_offsets(x, cu_seqlens=None, **dict.fromkeys(_MARKS) | {name: mark}) is not None:
            raise ValueError(
                f"{name}: expected cu_seqlens beside it, since FLA's layers keep packed documents "
                "apart only by that"
            )
