"""Puts the drop-ins behind flash-linear-attention's own functions, through its registry."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from deltarule import supports

_LARGEST_HEAD = 512


def register_backend(*functions: Callable[..., Any]) -> None:
    """Each function serves FLA's of the same name."""
    from fla import backends, ops

    class DeltaruleBackend(backends.BaseBackend):
        backend_type = "deltarule"
        env_var = "FLA_DELTARULE"
        priority = 1  # ahead of FlashQLA and FlashKDA, which are on wherever they are installed

    for function in functions:
        original = getattr(ops, function.__name__)
        backends.register(original, backend=DeltaruleBackend, verifier=verifier(function))(function)


def verifier(function: Callable[..., Any]) -> Callable[..., tuple[bool, str | None]]:
    """Says whether `function` takes a call, or why FLA should run it."""
    signature = inspect.signature(function)

    def verify(*arguments: Any, **keywords: Any) -> tuple[bool, str | None]:
        lack = _what_we_lack(signature.bind(*arguments, **keywords).arguments)
        return lack is None, lack and f"deltarule does not take {lack}"

    return verify


def _what_we_lack(call: dict[str, Any]) -> str | None:
    q, v = call["q"], call["v"]
    unknown = call.get("kwargs", {}).keys() - {"transpose_state_layout"}
    if unknown:
        return str(min(unknown))
    if call.get("cp_context") is not None:
        return "cp_context"
    if call.get("return_intermediate_states") and call.get("use_graph"):
        return "return_intermediate_states with use_graph"
    if any(getattr(value, "dtype", None) is torch.float64 for value in call.values()):
        return "float64"
    if max(q.shape[-1], v.shape[-1]) > _LARGEST_HEAD:
        return f"heads of more than {_LARGEST_HEAD} channels"
    if not q.is_cpu and not (q.is_cuda and supports("sm80", q.device.index)):
        return f"the device {q.device}"
    return None
