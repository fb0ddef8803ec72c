"""The forward passes that replace those of SGLang's delta-rule layers.

They leave SGLang's pools as its own kernels would, so any step can still go to the original.
"""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    eager_on_graph,
    is_in_breakable_cuda_graph,
)
from sglang.srt.model_executor.runner_backend_utils.hicache_graph_events import capture_layer_wait
from sglang.srt.model_executor.runner_utils.forward_batch import get_forward_batch
from sglang.srt.model_executor.runner_utils.prefill_graph import (
    is_in_full_prefill_graph,
    is_in_prefill_graph_scope,
)
from torch import Tensor

from deltarule.engines import _tokens
from deltarule.engines._sglang_step import run_step
from deltarule.engines._tokens import Heads, Tokens


def heads_of(attention: Any) -> Heads:
    return Heads(
        attention.num_k_heads, attention.num_v_heads, attention.head_k_dim, attention.head_v_dim
    )


def qwen3_5(layer: Any, hidden_states: Tensor, forward_batch: Any) -> Any:
    if not _takes(forward_batch):
        return type(layer).forward(layer, hidden_states, forward_batch)
    heads = heads_of(layer.attn)
    qkvz, ba = layer._forward_input_proj(hidden_states)
    beta, g = ba.chunk(2, 1)
    tokens = _tokens.qwen_tokens(heads, qkvz, beta, g, _new_output(heads, qkvz))
    return layer.out_proj(_attend(layer.attn, layer.norm, forward_batch, tokens))[0]


def qwen3_next(layer: Any, hidden_states: Tensor, forward_batch: Any) -> Any:
    if not _takes(forward_batch):
        return type(layer).forward(layer, hidden_states, forward_batch)
    heads = heads_of(layer.attn)
    qkvz, ba = layer._forward_input_proj(hidden_states)
    ungrouped = _tokens.ungroup_values(heads, qkvz, ba)
    tokens = _tokens.grouped_tokens(heads, qkvz, ungrouped, _new_output(heads, qkvz))
    return layer.out_proj(_attend(layer.attn, layer.norm, forward_batch, tokens))[0]


def kimi_linear(
    layer: Any, hidden_states: Tensor, positions: Tensor, forward_batch: Any, zero_allocator: Any
) -> Any:
    if not _takes(forward_batch):
        return type(layer).forward(layer, hidden_states, positions, forward_batch, zero_allocator)
    heads = heads_of(layer.attn)
    project = layer.forward_qkvbfg_fused if layer.do_fuse_qkvbfg else layer.forward_qkvbfg
    qkv, beta, g, norm_gate = project(hidden_states)
    tokens = _tokens.kimi_tokens(heads, qkv, g, beta, norm_gate, _new_output(heads, qkv))
    return layer.o_proj(_attend(layer.attn, layer.o_norm, forward_batch, tokens))[0]


def _takes(batch: Any) -> bool:
    """Verify steps keep their drafts in forms that only SGLang's own kernels write."""
    if torch.compiler.is_compiling() or is_in_full_prefill_graph():
        return False
    mode = batch.forward_mode
    return bool(mode.is_decode() or mode.is_extend_without_speculative())


def _new_output(heads: Heads, projection: Tensor) -> Tensor:
    return projection.new_empty(projection.shape[0], heads.value, heads.value_dim)


def _attend(attention: Any, norm: Any, batch: Any, tokens: Tokens) -> Tensor:
    backend = get_attn_backend()
    if not (is_in_prefill_graph_scope() and is_in_breakable_cuda_graph()):
        _run(attention, norm, batch, tokens)
    elif backend.linear_extend_in_graph():
        capture_layer_wait(attention.layer_id)
        _run(attention, norm, batch, tokens)
    else:
        _run_between_graphs(attention, norm, *tokens)
    return tokens.out.flatten(1)


@eager_on_graph
def _run_between_graphs(attention: Any, norm: Any, *tensors: Tensor) -> None:
    _run(attention, norm, get_forward_batch(), Tokens(*tensors))


def _run(attention: Any, norm: Any, batch: Any, tokens: Tokens) -> None:
    if batch.forward_mode.is_idle() or batch.global_num_token_non_padded_cpu == 0:
        tokens.out.zero_()  # a data-parallel rank with nothing to do
        return
    backend = get_attn_backend().linear_attn_backend
    cache = backend.state_layer_cache(attention.layer_id)
    conv_state, pool = cache.conv[0], cache.temporal
    is_kda = tokens.g.ndim == 3
    run_step(
        backend,
        batch,
        tokens,
        conv_state.mT if is_kda else conv_state,
        pool,
        conv_weight=attention.conv_weights,
        conv_bias=attention.bias,
        gate_activation="softplus" if attention.lower_bound is None else "bounded",
        gate_lower_bound=attention.lower_bound,
        a_log=attention.A_log.view(-1),
        dt_bias=attention.dt_bias.view(tokens.g.shape[1:]),
        beta_activation="sigmoid",
        norm_weight=norm.weight,
        norm_epsilon=norm.eps,
        norm_activation="silu" if norm.activation == "swish" else norm.activation,
    )
    if batch.logical_forward_mode.is_decode():
        # The prefix cache's copies of states that have reached its interval.
        slots = backend.forward_metadata.mamba_cache_indices
        backend._track_mamba_state_decode(batch, conv_state, pool, slots, attention.layer_id)
