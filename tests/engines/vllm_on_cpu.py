"""Runs vLLM's CUDA wheel without a GPU.

The scheduler, the pools and the metadata are vLLM's own. Its delta-rule layers take their CUDA
path under Triton's interpreter. PyTorch stands in for the CPU kernels that this wheel lacks.
"""

import importlib
import os
from itertools import pairwise
from unittest import mock

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.platforms import current_platform

from tests.engines import interpreter

_OPERATORS = torch.library.Library("_C", "FRAGMENT")


def install():
    _OPERATORS.define("init_cpu_memory_env(int[] nodes) -> ()")
    _OPERATORS.impl("init_cpu_memory_env", lambda _: None, "CompositeExplicitAutograd")
    torch.cpu._is_avx512_bf16_supported = lambda: False  # or vLLM packs the weights
    torch.cuda.Stream = torch.cpu.Stream  # Kimi's model makes one for layers that these lack
    _stand_in_for_attention()
    _take_cuda_paths()
    if os.environ.get("DELTARULE") == "1":
        from deltarule.engines import _support

        _support.device_obstacle = lambda _: None


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    rows = (slots >= 0).nonzero()[:, 0]
    blocks, offsets = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[rows]
    value_cache[blocks, :, offsets] = value[rows]


def _attend(*, query, output, query_start_loc, seq_lens, scale, block_table, **caches):
    spans = pairwise(query_start_loc.tolist())
    for (begin, end), length, blocks in zip(spans, seq_lens.tolist(), block_table, strict=False):
        keys, values = (
            caches[name][blocks.long()].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for name in ("key_cache", "value_cache")
        )
        visible = torch.arange(length) <= torch.arange(length - end + begin, length)[:, None]
        queries = query[begin:end].transpose(0, 1).float()
        output[begin:end] = scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def _stand_in_for_attention():
    from vllm.v1.attention.backends.cpu_attn import ops

    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache = _store
    ops.cpu_attention_with_kv_cache = _attend


def _take_cuda_paths():
    from vllm.model_executor.layers.mamba.ops import causal_conv1d

    # The prefill's convolution stays the CPU's, which is in PyTorch and much faster.
    prefill = causal_conv1d.causal_conv1d_fn
    with mock.patch.object(type(current_platform), "is_cpu", lambda _: False):
        importlib.reload(causal_conv1d)
    causal_conv1d.causal_conv1d_fn = prefill

    from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as qwen
    from vllm.v1.worker.workspace import init_workspace_manager

    layer = qwen.QwenGatedDeltaNetAttention
    construct = layer.__init__

    def construct_as_on_a_gpu(self, config, vllm_config, *args, **kwargs):
        doubles_beta = getattr(config, "linear_allow_neg_eigval", False)
        with mock.patch.object(config, "linear_allow_neg_eigval", False, create=True):
            construct(self, config, vllm_config, *args, **kwargs)
        if doubles_beta:
            self.beta_scale, self.enable_packed_recurrent_decode = 2.0, False
        self._forward_method = self.forward_cuda
        self._prefill_kernels_warmed_up = True
        if self.cache_config.enable_prefix_caching:
            self._checkpoint_alignment = 64
            self._checkpoint_exporter = MambaPrefillCheckpointExporter(self.conv_kernel_size - 1)

    layer.__init__ = construct_as_on_a_gpu
    init_workspace_manager(torch.device("cpu"))
    importlib.import_module("vllm.models.kimi_k3.nvidia.ops.third_party.kda")
    interpreter.prepare("flash_linear_attention.ops.", "third_party.kda")
