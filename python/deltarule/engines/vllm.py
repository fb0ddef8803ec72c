"""The plugin for vLLM."""

from __future__ import annotations

from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

import deltarule
from deltarule.engines._support import summary
from deltarule.engines._vllm_layers import KimiLayer, QwenLayer

_MIXINS = {
    "QwenGatedDeltaNetAttention": QwenLayer,
    "OlmoHybridGatedDeltaNetAttention": QwenLayer,
    "KimiGatedDeltaNetAttention": KimiLayer,
}

_logger = init_logger("vllm.deltarule")
_cache_spec = MambaBase.get_kv_cache_spec


def register() -> None:
    # vLLM keys its cache of compiled graphs by these variables, and the plugin changes the graphs.
    envs.environment_variables["DELTARULE"] = lambda: deltarule.__version__
    GatedDeltaNetAttention.__new__ = staticmethod(_new_layer)
    MambaBase.get_kv_cache_spec = _report_with_cache_spec


def _new_layer(cls: type, *args: Any, **kwargs: Any) -> Any:
    """Registers a replacement at a class's first use, so that only workers import its kernels."""
    name = cls.__name__
    if name in _MIXINS and name not in op_registry_oot:
        replacement = type(f"Deltarule{name}", (_MIXINS[name], cls), {"__module__": __name__})
        PluggableLayer.register_oot(replacement, name=name)
    return PluggableLayer.__new__(cls, *args, **kwargs)


def _report_with_cache_spec(self: Any, vllm_config: Any) -> Any:
    """vLLM asks this of every recurrent layer, ours or not, once the whole model is built."""
    obstacles = [
        getattr(layer, "deltarule_obstacle", f"the plugin does not know {type(layer).__name__}")
        for layer in vllm_config.compilation_config.static_forward_context.values()
        if isinstance(layer, MambaBase) and layer.mamba_type == MambaAttentionBackendEnum.GDN_ATTN
    ]
    log = _logger.warning_once if any(obstacles) else _logger.info_once
    log(summary("vLLM", obstacles))
    return _cache_spec(self, vllm_config)
