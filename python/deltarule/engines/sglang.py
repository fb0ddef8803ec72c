"""The plugin for SGLang."""

from __future__ import annotations

import logging
from collections.abc import Callable
from types import MethodType
from typing import Any

from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec, get_parallel

from deltarule.engines import _sglang_layers, _support

_BACKENDS = ("gdn_backend.GDNAttnBackend", "kda_backend.KDAAttnBackend")
# By the method that they replace, so a subclass counts unless it has a forward pass of its own.
_FORWARDS: dict[str, Callable[..., Any]] = {
    "Qwen3_5GatedDeltaNet.forward": _sglang_layers.qwen3_5,
    "Qwen3GatedDeltaNet.forward": _sglang_layers.qwen3_next,
    "KimiDeltaAttention.forward": _sglang_layers.kimi_linear,
}

_logger = logging.getLogger("sglang.deltarule")


def register() -> None:
    for backend in _BACKENDS:
        target = f"sglang.srt.layers.attention.linear.{backend}.__init__"
        HookRegistry.register(target, _take_layers, HookType.AFTER)


def _take_layers(_: None, backend: Any, model_runner: Any) -> None:
    """SGLang builds its back end once it has the model and the pools, and before any graph."""
    obstacles = []
    for layer in model_runner.model.modules():
        if isinstance(getattr(layer, "attn", None), RadixLinearAttention):
            obstacles.append(_obstacle(layer, backend))
            if obstacles[-1] is None:
                layer.forward = MethodType(_FORWARDS[type(layer).forward.__qualname__], layer)
    if not obstacles:  # a draft model
        return
    line = _support.summary("SGLang", obstacles)
    if None in obstacles and not model_runner.spec_algorithm.is_none():
        line += "; SGLang keeps the steps that verify drafts"
    _logger.log(logging.WARNING if any(obstacles) else logging.INFO, line)


def _obstacle(layer: Any, backend: Any) -> str | None:
    if type(layer).forward.__qualname__ not in _FORWARDS:
        return f"the plugin does not know {type(layer).__name__}"
    attention = layer.attn
    return (
        _support.device_obstacle(backend.device)
        or _support.layer_obstacle(
            _sglang_layers.heads_of(attention),
            attention.conv_weights.shape[-1],
            attention.activation,
        )
        or _mode_obstacle(backend)
    )


def _mode_obstacle(backend: Any) -> str | None:
    execution = get_exec()
    modes = {
        "ReplaySSM is on": execution.mamba.enable_linear_replayssm
        or execution.mamba.enable_linear_replayssm_spec,
        "multi-item scoring is on": execution.features.enable_mis,
        "deterministic inference is on": execution.deterministic.enable_deterministic_inference,
        "two-batch overlap is on": execution.overlap.enable_two_batch_overlap,
        "torch.compile is on": execution.graph.enable_torch_compile,
        "prefill context parallelism is on": get_parallel().enable_prefill_cp,
        # The pool then lags behind the verify kernel's own buffers.
        "FlashInfer verifies its drafts": getattr(backend, "accept_count", None) is not None,
    }
    return next((mode for mode, is_on in modes.items() if is_on), None)
