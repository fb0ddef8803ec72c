"""Mixins that put the part of vLLM's layers between their projections on the fused call.

vLLM may move or replace weights and pools at any time, so every step looks them up afresh.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.multi_stream_utils import execute_in_parallel
from vllm.utils.torch_utils import _encode_layer_name

from deltarule.engines import _support, _tokens
from deltarule.engines._tokens import Heads, Tokens
from deltarule.engines._vllm_step import run_step

if TYPE_CHECKING:
    from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention as _Base
else:
    _Base = object

# Up to this many tokens, vLLM's graphs run the gates' small projection beside the large one.
_MOST_OVERLAPPED_TOKENS = 256


def _mode_obstacle(config: Any) -> str | None:
    if config.cache_config.use_replayssm:
        return "ReplaySSM is on"
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set"
    # These two profile with made-up batches whose sequences may share slots, which is a fault here.
    if config.speculative_config and config.speculative_config.enable_adaptive_verification:
        return "adaptive verification is on"
    if config.parallel_config.decode_context_parallel_size > 1:
        return "decode context parallelism is on"
    return None


class _Layer(_Base):
    deltarule_obstacle: str | None

    def _examine(self, config: Any, heads: Heads, conv_activation: str) -> None:
        self._heads = heads
        self.deltarule_obstacle = (
            _support.device_obstacle(config.device_config.device_type)
            or _support.layer_obstacle(heads, self.conv1d.weight.shape[-1], conv_activation)
            or _mode_obstacle(config)
        )

    def _run(self, tokens: Tokens, norm: Any, **gates: Any) -> None:
        step = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if step is None:  # vLLM is measuring its memory, and has no pools yet
            tokens.out.zero_()
            return
        conv_state, pool = self.kv_cache
        convolution = self.conv1d
        run_step(
            step,
            tokens,
            conv_state if is_conv_state_dim_first() else conv_state.mT,
            pool,
            conv_weight=convolution.weight.squeeze(1),
            conv_bias=convolution.bias,
            a_log=self.A_log,
            norm_weight=norm.weight,
            norm_epsilon=norm.eps,
            norm_activation=norm.activation,
            **gates,
        )


class QwenLayer(_Layer):
    """For `QwenGatedDeltaNetAttention`. It reuses that layer's operator, where graphs split."""

    def __init__(self, config: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        qk_heads, value_heads = self.num_k_heads // self.tp_size, self.num_v_heads // self.tp_size
        heads = Heads(qk_heads, value_heads, self.head_k_dim, self.head_v_dim)
        self._examine(vllm_config, heads, self.activation)

    def forward_cuda(self, hidden_states: Tensor, qkvz_input: Any = None) -> Any:
        if self.deltarule_obstacle:
            return super().forward_cuda(hidden_states, qkvz_input)
        qkvz, rest = self._project(hidden_states, qkvz_input)
        heads = self._heads
        if self.gqa_interleaved_layout:
            rest = _tokens.ungroup_values(heads, qkvz, rest)
        out = qkvz.new_empty(qkvz.shape[0], heads.value, heads.value_dim)
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(
            qkvz, rest, out, _encode_layer_name(self.prefix)
        )
        return self.out_proj(out.flatten(1))[0]

    def _project(self, hidden_states: Tensor, quantised: Any) -> tuple[Tensor, Tensor]:
        source = hidden_states if quantised is None else quantised
        if self._ba_stream is None:
            return self.in_proj_qkvz(source)[0], self.in_proj_ba(hidden_states)[0]
        few = hidden_states.shape[0] <= _MOST_OVERLAPPED_TOKENS
        qkvz, others = execute_in_parallel(
            lambda: self.in_proj_qkvz(source)[0],
            [lambda: self.in_proj_ba(hidden_states)[0]],
            self._ba_events[0],
            [self._ba_events[1]],
            [self._ba_stream],
            enable=few and torch.cuda.is_current_stream_capturing(),
        )
        return qkvz, others[0]

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor
    ) -> None:
        if self.deltarule_obstacle:
            super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)
            return
        if self.gqa_interleaved_layout:
            tokens = _tokens.grouped_tokens(self._heads, mixed_qkvz, ba, core_attn_out)
        else:
            beta, g = self.split_ba(ba)
            tokens = _tokens.qwen_tokens(self._heads, mixed_qkvz, beta, g, core_attn_out)
        self._run(
            tokens,
            self.norm,
            gate_activation="softplus",
            dt_bias=self.dt_bias,
            beta_activation="sigmoid" if self.beta_scale == 1 else "double_sigmoid",
        )


class KimiLayer(_Layer):
    """For `KimiGatedDeltaNetAttention`."""

    def __init__(self, config: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        heads = Heads(self.local_num_heads, self.local_num_heads, self.head_dim, self.head_dim)
        self._examine(vllm_config, heads, "silu")

    def _forward(self, **projections: Tensor) -> None:
        if self.deltarule_obstacle:
            super()._forward(**projections)
        else:
            self._fused_forward(**projections)

    @eager_break_during_capture
    def _fused_forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        self._run(
            _tokens.kimi_tokens(self._heads, mixed_qkv, g1, beta, g2, core_attn_out),
            self.o_norm,
            gate_activation="softplus" if self.gate_lower_bound is None else "bounded",
            gate_lower_bound=self.gate_lower_bound,
            dt_bias=self.dt_bias.view(-1, self.head_dim),
            beta_activation="sigmoid",
        )
